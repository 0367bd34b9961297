"""Turns a reference and its arguments into a problem that candidates can be judged on."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lastbit import _adapters, _native
from lastbit._adapters import dlpack
from lastbit._call import effects, gradients, selection
from lastbit._call.arguments import Arguments, is_tensor, positional_names
from lastbit._call.counterparts import Counterparts
from lastbit._call.effects import Output
from lastbit._call.gradients import Grad, NothingToDifferentiate, is_wanted, names_in
from lastbit._call.layers import is_layer, weights_of
from lastbit._call.modules import TURN, is_module, state_of
from lastbit._call.omissions import grouped
from lastbit._call.pairing import Pairing, borrowed
from lastbit._call.placement import is_marked
from lastbit._call.reach import plain_name, reach_of, weights_in
from lastbit._call.runner import FirstRun, Runner
from lastbit._call.selection import Outputs
from lastbit._call.signature import Obstacle, Role, Signature, Slot
from lastbit._native import Tensor

native = _adapters.to_native


@dataclass(frozen=True)
class Options:
    grad: Grad = False
    precision: str | None = None
    seed: int = 0
    hold: str | Sequence[str] = ()
    # A kernel must give every gradient, unless the caller has marked some inputs.
    asks_for_all: bool = False
    # What the reference does to its arguments counts.
    effects: bool = True
    # What the caller has already left out.
    skipped: tuple[str, ...] = ()
    # The weights that the reference captures count, and the buffers that it updates.
    state: bool = False
    outputs: Outputs = None
    upstream: Any = None
    # The call is a hunt's variant of the one that `outputs` and `upstream` were given for.
    is_variant: bool = False
    # The places of the outputs that the kernel gives no gradient.
    detached: frozenset[int] = frozenset()
    # The reference is known to run on the CPU, so a call that it refuses there is not tried on a device.
    runs_on_cpu: bool = False


@dataclass(frozen=True)
class Problem:
    native: _native.Problem
    signature: Signature
    # The same problem where the reference breaks the near ties of a router in other ways.
    alternatives: Callable[[], Iterable[Problem]] = tuple
    reference: Runner | None = None
    # The same problem with no upstream gradient for the outputs in some places.
    without_upstream: Callable[[frozenset[int]], Problem] | None = None
    # Raises for inputs that the reference refuses, and that could make a device fault.
    guard: Callable[[Sequence[Tensor]], None] | None = None
    # It has no formula because the reference draws random numbers.
    is_random: bool = False

    @property
    def runs_on_cpu(self) -> bool:
        return self.reference is None or self.reference.main_device == "cpu"

    def first_run(self, runner: Runner) -> tuple[Problem, Runner, FirstRun]:
        """Also the problem and runner to go on with, since the kernel may give some results no gradient."""
        first = runner.observed_run(self.native.inputs)
        if not runner.detached or self.without_upstream is None:
            return self, runner, runner.with_omissions(first)
        problem = self.without_upstream(runner.detached)
        runner = replace(runner, signature=problem.signature)
        if problem.signature.output_names() != self.signature.output_names():
            first = runner.observed_run(problem.native.inputs)
        return problem, runner, runner.with_omissions(first)

    def runner(
        self, candidate: Callable[..., Any], framework: str, devices: Sequence[str], check_dtype: bool = True
    ) -> Runner:
        """`devices` has one for each argument input, or one for all."""
        signature, inputs = self.signature, self.native.inputs
        state, layer = state_of(candidate), weights_of(candidate) if is_layer(candidate) else {}
        pairing = Pairing(signature, inputs, self.reference, check_dtype)
        shared, transposed, counterparts, reached = pairing.pairs(candidate, framework)
        casts = {name: (f"torch.{inputs[shared[name]].dtype}", x.dtype) for name, x in state.items() if name in shared}
        casts = {name: pair for name, pair in casts.items() if pair[0] != str(pair[1]) and not pair[1].is_complex}
        homes = {shared[n]: _adapters.adapter_of(x).device(x) for n, x in (layer or state).items() if n in shared}
        usual = next((device for device in (*devices, *homes.values()) if device != "cpu"), "cpu")
        given = dict(enumerate(devices[: len(signature.placement.members)]))
        everywhere = [(given | homes).get(index, usual) for index in range(len(signature.slots))]
        dtypes = self.native.output_dtypes() if _adapters.named(framework).NARROWS_INT64 else []
        indices = frozenset(nth for nth, dtype in enumerate(dtypes) if dtype == "int64")
        return Runner(
            candidate,
            signature,
            framework,
            everywhere or [usual],
            shared,
            casts,
            transposed,
            is_kernel=True,
            indices=indices,
            guard=self.guard,
            counterparts=counterparts,
            reached=reached,
        )


def attribute(value: Any) -> Any:
    """As JSON can hold it. Infinity, and what the operator will refuse, travel as text."""
    if isinstance(value, (tuple, list)):
        return [attribute(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    is_plain = isinstance(value, (int, str)) or value is None or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def as_asked(signature: Signature, options: Options) -> Signature:
    signature = signature.changing(signature.named("hold", names_in(options.hold)), held=True)
    if options.asks_for_all and not any(signature.placement.marked):
        signature = signature.changing(range(len(signature.placement.members)), marked=True)
    return replace(signature, has_effects=options.effects, skipped=(*options.skipped, *signature.skipped))


def unposed(arguments: Arguments, parameters: Sequence[str], options: Options) -> Signature:
    signature = Signature.of(arguments, parameters)
    return replace(signature, has_state=options.state, is_selective=options.outputs is not None)


def with_upstream(signature: Signature, outputs: Sequence[Output], options: Options) -> tuple[Signature, list[Tensor]]:
    signature, upstream = gradients.with_upstream(
        signature,
        outputs,
        options.seed,
        options.outputs,
        options.upstream,
        detached=options.detached,
        is_lenient=options.is_variant,
    )
    names = signature.output_names()
    reasons = {names[place]: "the kernel gives that result no gradient" for place in sorted(options.detached)}
    return replace(signature, skipped=(*signature.skipped, *grouped("gradient through", reasons))), upstream


def of_builtin(operator: str, arguments: Arguments, options: Options) -> Problem:
    names = _native.builtin_parameters(operator)
    if len(arguments.args) > len(names):
        raise TypeError(f"{operator} takes at most {len(names)} arguments: {', '.join(names)}")
    named = {**dict(zip(names, arguments.args, strict=False)), **arguments.kwargs}
    attributes = json.dumps({name: attribute(value) for name, value in named.items() if not is_tensor(value)})
    signature = unposed(arguments, names, options)
    if len(signature.slots) < len(signature.placement.sources):
        # The formula has an input for each parameter.
        copies = [_adapters.adapter_of(x).packed(x) for _, x in arguments.tensors()]
        signature = unposed(arguments.with_tensors(copies), names, options)
    signature, inputs = as_asked(signature, options), list(signature.placement.inputs)
    tensors = list(zip(signature.argument_names(), inputs, strict=True))
    formula, shape = _native.builtin_formula(operator, attributes, tensors, is_wanted(options.grad))
    if is_wanted(options.grad):
        signature = gradients.with_leaves(signature, inputs, options.grad, frozenset())
        if not signature.leaves:
            raise NothingToDifferentiate("grad names no input")
        signature = replace(signature, returned=("output",))
        formula = formula.keeping(signature.output_names())
        output = Output(dict(tensors).get("x", inputs[0]).dtype, shape)
        signature, upstream = with_upstream(signature, [output], options)
        inputs += upstream
    signature = selection.with_outputs(replace(signature, returned=("output",)), options.outputs, options.is_variant)
    return Problem(_native.Problem(inputs, signature.for_core(), [], formula, None, options.precision), signature)


@dataclass(frozen=True)
class Reference:
    """A function that says what is right, and where it runs."""

    function: Callable[..., Any]
    framework: str = "torch"
    # One for each argument input, or one for all.
    devices: Sequence[str] = ("cpu",)
    # Why it gets no formula, where that is known beforehand.
    obstacle: str | None = None
    order: dict[str, Any] | None = None
    # The argument inputs, such as labels, that keep their values in reruns and have no gradient.
    held: frozenset[int] = frozenset()
    # Entered around each of its forward passes.
    intercepting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def results_of(runner: Runner, inputs: Sequence[Tensor], traced: Any) -> tuple[Signature, list[Output]]:
    """The signature with the reference's results, from its trace where that shows no write to an argument."""
    signature = runner.signature
    # A trace does not show that a module has put another tensor in a buffer's place.
    has_buffers = signature.has_state and any(slot.weight and slot.weight.is_buffer for slot in signature.slots)
    if traced is not None and not ((traced.written or has_buffers) and signature.has_effects):
        return traced.signature, traced.outputs
    try:
        return effects.by_running(runner, inputs)
    except (RuntimeError, TypeError):
        # Not every operator runs in 16 bits, and the truth needs only float64.
        if all(x.dtype == "float64" for x in inputs if x.is_float):
            raise
        signature, outputs = effects.by_running(runner, effects.widened(inputs))
        usual = next(x.dtype for x in inputs if x.is_float)
        wide = [y._replace(dtype=usual) if y.dtype == "float64" else y for y in outputs]
        return signature, wide


def with_side_effects(runner: Runner, traced: Any) -> Signature:
    """The signature with what the reference changes beside its arguments' tensors."""
    signature, observed = runner.signature, runner.observed
    writes_weights = traced is not None and not traced.written.isdisjoint(signature.places(Role.WEIGHT))
    unjudged = ["what the reference changes inside a module or other object: pass a dataclass, or the tensors"]
    skipped = (*signature.skipped, *(unjudged if observed.changes_objects else ()))
    return replace(
        signature, is_stateful=observed.changes_itself or writes_weights or bool(signature.updated), skipped=skipped
    )


def with_undefined(signature: Signature, undefined: dict[int, Any]) -> Signature:
    names = signature.output_names()
    if len(undefined) == len(names) > 0 and all(where.all() for where in undefined.values()):
        raise ValueError("there is nothing to judge: the reference returns memory that it never writes")
    said = (f"{where.sum()} elements of {names[n]}: the reference never writes them" for n, where in undefined.items())
    return replace(signature, undefined=undefined, skipped=(*signature.skipped, *said))


def reference_runner(reference: Reference, arguments: Arguments, options: Options) -> tuple[Runner, list[Tensor]]:
    """With its inputs: the arguments, the weights of the module that it is, and the other weights that it uses."""
    function = reference.function
    signature = unposed(arguments, positional_names(function), options)
    with TURN.lock:
        state = weights_of(function)
        own = {id(weight.tensor): weight for weight in (weights_in(function) if is_module(function) else ())}
        places = {name: len(signature.slots) + nth for nth, name in enumerate(state)}
        signature = signature.adding(
            Slot(name, Role.WEIGHT, (tuple(name.split(".")),), marked=is_marked(x), weight=own.get(id(x)))
            for name, x in zip(map(plain_name, state), state.values(), strict=True)
        )
        inputs = [*signature.placement.inputs, *(native(x).parts() for x in state.values())]
        runner = Runner(function, signature, reference.framework, reference.devices, places, order=reference.order)
        runner = replace(runner, intercepting=reference.intercepting)
        if reference.framework == "torch" and runner.main_device != "cpu":
            runner = replace(runner, surroundings=importlib.import_module("lastbit._lowering.ranges").RangeChecks)
        if not options.state or reference.framework != "torch":
            return runner, inputs
        reach = reach_of(function, arguments.objects(signature.parameters))
        runner = replace(runner, reached=borrowed(reach, function, signature, Counterparts(), remembers=False))
        if not (others := [weight for weight in reach.weights if id(weight.tensor) not in own]):
            return runner, inputs
        reads = importlib.import_module("lastbit._call.reads")
        used, is_all = reads.used_weights(runner, inputs, others)
        signature = signature.adding(reads.slots_of(used, [slot.name for slot in signature.slots]))
        if not is_all and is_wanted(options.grad):
            unknown = "gradients of other weights that the reference may capture: it raised in the run that finds them"
            signature = replace(signature, skipped=(unknown,))
        inputs += [native(weight.tensor).parts() for weight in used]
    counterparts = Counterparts.of_reference(signature)
    related = {id(root) for own in runner.reached for root in own.roots} | {id(weight.root) for weight in used}
    reach.modules = [root for root in reach.modules if id(root) in related]
    reached = borrowed(reach, function, signature, counterparts, remembers=False)
    return replace(runner, signature=signature, counterparts=counterparts, reached=reached), inputs


def of_reference(reference: Reference, arguments: Arguments, options: Options, choices: Any = None) -> Problem:
    """`choices` take the place of those that the reference makes and reads."""
    runner, inputs = reference_runner(reference, arguments, options)
    runner = replace(runner, signature=as_asked(runner.signature, options).changing(reference.held, held=True))
    lowering = None if reference.obstacle else importlib.import_module("lastbit._lowering")

    traced: Any = lowering and lowering.forward_trace(runner, inputs)
    alternatives: Callable[[], Iterable[Problem]] = tuple
    if lowering and not isinstance(traced, Obstacle) and (own := traced.trace.choices):
        others = functools.partial(lowering.other_choices, runner, tuple(inputs), own)
        alternatives = lambda: (of_reference(reference, arguments, options, other) for other in others())  # noqa: E731
        runner = lowering.with_choices(runner, choices or own, traced.trace.pinned)
        traced = lowering.forward_trace(runner, inputs)
    obstacle = traced.reason if isinstance(traced, Obstacle) else reference.obstacle
    is_random = isinstance(traced, Obstacle) and traced.is_random
    traced = None if obstacle else traced
    signature, outputs = results_of(runner, inputs, traced)
    if not outputs and options.effects:
        raise ValueError("there is nothing to judge: the reference returns no tensor and changes no argument")
    signature = with_side_effects(replace(runner, signature=signature), traced)
    signature, inputs = effects.poisoned(replace(runner, signature=signature), inputs)
    if lowering is not None and traced is not None:
        # Not every operator runs in 16 bits.
        with contextlib.suppress(RuntimeError, TypeError):
            found = lowering.undefined_elements(replace(runner, signature=signature), inputs, traced.trace)
            signature = with_undefined(signature, found)
    if is_wanted(options.grad):
        signature = gradients.with_leaves(signature, inputs, options.grad, reference.held)
        signature, upstream = with_upstream(signature, outputs, options)
        inputs += upstream

    def traced_whole(signature: Signature) -> Any:
        """The trace of every pass, or what stands in its way."""
        whole = replace(runner, signature=signature)
        if lowering is not None and not obstacle:
            return lowering.whole_trace(whole, inputs, traced)
        return obstacle

    def differentiated(signature: Signature) -> tuple[Any, bool]:
        """Also whether any input has a gradient."""
        whole = traced_whole(signature)
        if not isinstance(whole, str):
            return whole, whole.has_gradient
        with (real := replace(runner, signature=signature)).running():
            return whole, any(gradient is not None for gradient in real.attempt(inputs, ones=False)[1])

    if signature.leaves is None or not options.effects:
        whole = traced_whole(signature)
    else:
        try:
            whole, has_gradient = differentiated(signature)
        except RuntimeError:
            signature = gradients.without_refused(signature, differentiated)
            whole, has_gradient = differentiated(signature)
        if not has_gradient:
            raise NothingToDifferentiate("no result of the reference has a gradient for the chosen inputs")
        signature = replace(signature, detached=runner.observed.detached)
    # The reference gives every output, and the kernel's runner leaves out those that are not judged.
    unjudged = selection.with_outputs(signature, options.outputs, options.is_variant).unjudged
    runner = replace(runner, signature=signature)

    def without_upstream(detached: frozenset[int]) -> Problem:
        return of_reference(reference, arguments, replace(options, detached=detached), choices)

    if lowering is None or isinstance(whole, str):
        posed = _native.Problem(
            inputs, signature.for_core(), signature.output_names(), whole, runner, options.precision
        )
        alternatives, guard = tuple, None
    else:
        posed, signature = lowering.problem(runner, inputs, whole, options.precision)
        guard = lowering.guard(runner, traced)
    return Problem(
        posed, replace(signature, unjudged=unjudged), alternatives, runner, without_upstream, guard, is_random
    )


def on_cpu_first(reference: Reference, arguments: Arguments, options: Options) -> Problem:
    """A device may lack float64, and has fused operators of its own. Some references run only there, though."""
    try:
        return of_reference(replace(reference, devices=["cpu"]), arguments, options)
    except Exception:
        if options.runs_on_cpu or set(reference.devices) == {"cpu"}:
            raise
    return of_reference(reference, arguments, options)


def of_foreign_reference(reference: Reference, arguments: Arguments, options: Options) -> Problem:
    """Beside other tensors the reference is taken for PyTorch, unless it only runs on their kind."""
    own = replace(reference, obstacle=f"the reference is written in {reference.framework}, not PyTorch")
    if is_layer(reference.function) or importlib.util.find_spec("torch") is None:
        return of_reference(own, arguments, options)
    try:
        return of_reference(Reference(reference.function), arguments, options)
    except (TypeError, ValueError, AttributeError, RuntimeError):
        return of_reference(own, arguments, options)


def carried_by_dlpack(candidate: Callable[..., Any], arguments: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """Other libraries' arrays become NumPy's, or else PyTorch's. The candidate gets them back in their own kind."""
    given = [x for _, x in arguments.tensors()]
    foreign = [x for x in given if _adapters.framework_of(x) == "numpy"]
    if all(isinstance(x, (np.ndarray, np.generic)) for x in foreign):
        return candidate, arguments
    is_readable = all(_adapters.framework_of(dlpack.readable(x)) == "numpy" for x in foreign)
    carried = dlpack.readable if is_readable else importlib.import_module("torch").from_dlpack
    makers = [dlpack.maker(x) for x in given]

    def call(*args: Any, **kwargs: Any) -> Any:
        passed = Arguments(args, kwargs)
        own = passed.with_tensors([make(x) for make, (_, x) in zip(makers, passed.tensors(), strict=True)])
        return candidate(*own.args, **own.kwargs)

    return call, arguments.with_tensors([carried(x) for x in given])


def framework_and_devices(arguments: Arguments, function: Callable[..., Any]) -> tuple[str, list[str]]:
    """The framework of the caller's tensors, and the device of each."""
    tensors = [value for _, value in arguments.tensors()] or list(weights_of(function).values())
    frameworks = {_adapters.framework_of(tensor) or "numpy" for tensor in tensors} or {"torch"}
    if len(frameworks) > 1:
        raise TypeError(f"the inputs mix tensors of {' and '.join(sorted(frameworks))}")
    adapter = _adapters.named(framework := frameworks.pop())
    return framework, [adapter.device(tensor) for tensor in tensors] or ["cpu"]


def prepare(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    arguments: Arguments,
    grad: Grad,
    precision: Any,
    *,
    hold: str | Sequence[str] = (),
    check_dtype: bool = True,
    effects: bool = True,
    state: bool = False,
    outputs: Outputs = None,
    upstream: Any = None,
    is_variant: bool = False,
    runs_on_cpu: bool = False,
) -> tuple[Problem, Runner]:
    """The problem and the candidate's runner, for a call from Python."""
    candidate, arguments = carried_by_dlpack(candidate, arguments)
    framework, devices = framework_and_devices(arguments, candidate)
    if set(devices) != {"cpu"} and arguments.tensors():
        devices = [devices[members[0]] for members in Signature.of(arguments).placement.members]
    precision = None if precision is None else getattr(precision, "__name__", str(precision))
    if upstream is not None and not (is_wanted(grad) or is_variant):
        raise ValueError("upstream is given, but no gradient is judged: pass grad=True too")
    options = Options(
        grad,
        precision,
        hold=hold,
        effects=effects,
        state=state,
        outputs=outputs,
        upstream=upstream,
        is_variant=is_variant,
        runs_on_cpu=runs_on_cpu,
    )
    if isinstance(reference, str):
        problem = of_builtin(reference, arguments, options)
    elif framework == "torch":
        homes = [str(weight.device) for weight in state_of(reference).values()]
        problem = on_cpu_first(Reference(reference, devices=[*devices, *homes]), arguments, options)
    else:
        problem = of_foreign_reference(Reference(reference, framework, devices), arguments, options)
    return problem, problem.runner(candidate, framework, devices, check_dtype)
