"""From a Triton function and its arguments to a kernel that the core can run, by Triton's own front end.

None of Triton's passes runs. They would fold constants and casts, and those roundings would lose their lines.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.compiler import ASTSource, code_generator, make_backend
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from lastbit._call.autotuning import replaced
from lastbit._native import TritonKernel
from lastbit._triton import gpus
from lastbit._triton.state import STATE

LIBRARY = os.path.dirname(triton.__file__) + os.sep
COMPILING = threading.RLock()

Edit = tuple[tuple[str, str, str], ...]


@dataclass(frozen=True, eq=False)
class Compiled:
    name: str
    native: TritonKernel
    # The user's functions that it is made of.
    functions: tuple[JITFunction, ...]
    # The length of its IR, which compiling takes time in proportion to.
    size: int
    source: ASTSource
    options: Any


class ExactConstants(TritonSemantic):  # type: ignore[misc]
    """Writes a constant in float64 and casts it, so that an exact run can skip that cast like any other."""

    def scalar_constant(self, value: Any, dtype: Any) -> Any:
        is_rounded = dtype is not None and dtype.is_standard_floating() and not dtype.is_fp64() and value != 0
        if not is_rounded or not hasattr(self.builder, "create_fp_trunc"):
            return super().scalar_constant(value, dtype)
        return self.tensor(self.builder.create_fp_trunc(self.builder.get_fp64(value), dtype.to_ir(self.builder)), dtype)


def compilable(value: Any) -> Any:
    """Under TRITON_INTERPRET=1, `triton.jit` makes functions that the front end does not take."""
    if type(value) is not InterpretedFunction:
        return value
    if "lastbit_twin" not in vars(value):
        value.lastbit_twin = JITFunction(value.fn, **value.kwargs)
        # Triton could not hash the functions that it calls.
        value.lastbit_twin.hash = f"{id(value):x}"
    return value.lastbit_twin


def numbered_lines(function: JITFunction) -> dict[str, str]:
    """Its source, by "path:number"."""
    decorators = next(nth for nth, text in enumerate(function.raw_src) if text.lstrip().startswith("def "))
    path, first = function.fn.__code__.co_filename, function.starting_line_number + decorators
    return {f"{path}:{number}": text for number, text in enumerate(function.src.split("\n"), first)}


class Generator(code_generator.CodeGenerator):  # type: ignore[misc]
    """Triton makes one for the kernel and one for each function that it calls."""

    def __init__(self, context: Any, prototype: Any, gscope: Any, *args: Any, seen: Any, edit: Edit, **kwargs: Any):
        scope = {name: compilable(value) for name, value in gscope.items()}
        super().__init__(context, prototype, scope, *args, **kwargs)
        self.semantic, self.edit = ExactConstants(self.builder), edit
        seen[id(self.jit_fn)] = self.jit_fn

    def visit_Module(self, node: Any) -> None:
        lines = numbered_lines(self.jit_fn) if self.edit else {}
        if changes := {line: after for line, _, after in self.edit if line in lines}:
            with replaced(self.jit_fn, _src="\n".join((lines | changes).values())):
                node = self.jit_fn.parse()
        super().visit_Module(node)

    def visit_Attribute(self, node: Any) -> Any:
        value = compilable(super().visit_Attribute(node))
        is_method = isinstance(getattr(value, "__self__", None), tl.tensor)
        if is_method and type(function := vars(tl).get(node.attr)) is InterpretedFunction:
            return code_generator.BoundJITMethod(value.__self__, compilable(function))
        return value

    def call_JitFunction(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        return super().call_JitFunction(compilable(fn), *args, **kwargs)


def hashable(value: Any) -> tuple[Any, Any]:
    """It tells 1 from 1.0 and True, which Python takes for equal."""
    if isinstance(value, (tuple, list)):
        return type(value), tuple(map(hashable, value))
    if isinstance(value, tl.constexpr):
        return hashable(value.value)
    return type(value), value if isinstance(value, JITFunction) else repr(value)


def constants_in(kind: Any, value: Any) -> Hashable:
    """An argument's other traits, such as its alignment, change no result."""
    if isinstance(kind, tuple):
        return tuple(map(constants_in, kind, value))
    return hashable(value) if kind == "constexpr" else None


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """An edit may make no sense. Triton then prints the whole module, and MLIR its errors, past Python."""
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        errors = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(errors, 2)
            os.close(errors)


@functools.cache
def backend_for(gpu: str) -> Any:
    return make_backend(gpus.GPUS[gpu].target)


class Frontend:
    """The kernels of one function for one GPU."""

    def __init__(self, function: JITFunction) -> None:
        # It is held, so that no other function gets its `id`.
        self.function, self.backend = function, backend_for(STATE.gpu)
        self.bind = create_function_from_signature(function.signature, function.params, self.backend)
        self.kernels: dict[Hashable, Compiled] = {}

    def compile(self, bound: Any, kinds: Any, keywords: dict[str, Any], edit: Edit) -> Compiled:
        # Checks for overflow would be dead code without `debug`.
        keywords = {"sanitize_overflow": bool(keywords["debug"]), **keywords}
        options, signature, constants, attributes = self.function._pack_args(self.backend, keywords, bound, kinds, None)
        source = ASTSource(self.function, signature, {path: compilable(x) for path, x in constants.items()}, attributes)
        context, backend, seen = ir.context(), self.backend, dict[int, JITFunction]()
        ir.load_dialects(context)
        backend.load_dialects(context)
        tools = backend.get_codegen_implementation(options), backend.get_module_map()
        generator = functools.partial(Generator, seen=seen, edit=edit)
        quiet = silenced() if edit else contextlib.nullcontext()
        with (
            COMPILING,
            replaced(code_generator, CodeGenerator=generator),
            replaced(knobs.runtime, interpret=False),
            quiet,
        ):
            module = source.make_ir(gpus.current().target, options, *tools, context)
        # MLIR prints a module in its generic form if it is invalid, as one with an attribute of no dialect is.
        module.set_attr("generic", ir.builder(context).get_bool_attr(True))
        text = str(module)
        own = tuple(own for own in seen.values() if not own.fn.__code__.co_filename.startswith(LIBRARY))
        return Compiled(module.get_entry_func_name(), TritonKernel(text, LIBRARY), own, len(text), source, options)


FRONTENDS: dict[tuple[int, str], Frontend] = {}


def kernel_for(
    function: Any, args: Sequence[Any], keywords: dict[str, Any], edit: Edit
) -> tuple[Compiled, dict[str, Any], list[Any]]:
    """Also gives the arguments by name, and the type of each as Triton writes it."""
    function = compilable(function)
    if (place := (id(function), STATE.gpu)) not in FRONTENDS:
        FRONTENDS[place] = Frontend(function)
    frontend = FRONTENDS[place]
    keywords = {**keywords, "debug": keywords.get("debug", function.debug) or knobs.runtime.debug}
    bound, kinds, options = frontend.bind(*args, **keywords)
    # This also finds the global values that it uses.
    source = function.cache_key
    used = [scope.get(name) for (name, _), (_, scope) in function.used_global_vals.items()]
    key = source, hashable([*used, *options.items()]), tuple((kind, constants_in(kind, x)) for kind, x in kinds)
    if edit:
        kernel = frontend.compile(bound, kinds, keywords, edit)
    elif (kernel := frontend.kernels.get(key)) is None:  # type: ignore[assignment]
        kernel = frontend.kernels[key] = frontend.compile(bound, kinds, keywords, ())
    return kernel, bound, [kind for kind, _ in kinds]
