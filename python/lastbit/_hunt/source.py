"""A failing call as a test to paste."""

from __future__ import annotations

import inspect
import keyword
import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from lastbit._call.arguments import Arguments
from lastbit._call.problem import native
from lastbit._call.selection import entries_of
from lastbit._call.signature import Role
from lastbit._hunt.drafts import Layout, Operand, values_of
from lastbit._hunt.example import Example
from lastbit._hunt.literals import Code, LiteralWriter
from lastbit._hunt.subject import Call, surroundings

# A test spells out no more values than this.
MAX_LITERAL_VALUES = 1 << 18


def identifier(name: Any, otherwise: str) -> str:
    taken = ("torch", "np", "paddle", "lastbit", "inf", "nan", "partial", "numpy", "types", "enum")
    is_usable = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and name not in taken
    return name if is_usable else otherwise


def tensor_source(operand: Operand, framework: str, device: str) -> str:
    memory, view = operand.memory()
    flat, dtype, shape = values_of(memory).reshape(-1), operand.dtype, list(memory.shape)
    # Enough digits to give the same bits.
    digits = {8: 17, 4: 9}.get(memory.itemsize, 5)
    numbers = ", ".join(repr(float(f"{x:.{digits}g}")) if memory.is_float else str(x) for x in flat.tolist())
    if framework == "torch":
        text = (
            f"torch.tensor([{numbers}], dtype=torch.{dtype}" + ("" if device == "cpu" else f", device={device!r}") + ")"
        )
        return f"{text}.as_strided({view.shape}, {view.strides}, {view.offset})" if view else f"{text}.reshape({shape})"
    if framework == "paddle":
        text = f"paddle.to_tensor([{numbers}], {dtype!r}, place={device!r})"
        place = view and f"{list(view.shape)}, {list(view.strides)}, {view.offset * memory.itemsize}"
        return f"paddle.as_strided({text}, {place})" if view else f"{text}.reshape({shape})"
    text = f"np.array([{numbers}], {dtype!r})"
    place = view and f"[{view.offset}:], {view.shape}, {[stride * memory.itemsize for stride in view.strides]}"
    return f"np.lib.stride_tricks.as_strided({text}{place})" if view else f"{text}.reshape({shape})"


def quoted(function: Any) -> str:
    """Its source, without annotations."""
    return re.sub(r": Any\b| -> \w+", "", inspect.getsource(function))


def chosen_results(example: Example, call: Call) -> tuple[tuple[int | str, ...], list[Operand | None]]:
    """The call's `outputs` and `upstream`. Each is empty where the default holds."""
    subject, draft = example.subject, call.draft
    if subject.outputs is None and not subject.has_own_upstream and not draft.unjudged:
        return (), []
    with subject.sides(call) as sides:
        problem, _ = subject.pose(*sides, call.arguments, False if draft.forward_only else subject.grad)
    signature = problem.signature
    names = [name for name in signature.output_names() if name not in draft.unjudged]
    given = entries_of(subject.outputs) if subject.outputs is not None else names if draft.unjudged else []
    outputs = tuple(entry for entry in given if isinstance(entry, int) or entry in names)
    if not signature.has_own_upstream:
        return outputs, []
    tensors = (problem.native.inputs[place] for place in signature.places(Role.UPSTREAM))
    operands = {n: Operand(x.dtype, values_of(x), Layout()) for n, x in zip(signature.seeded, tensors, strict=True)}
    count = len(signature.returned or ())
    count += len(signature.changed) if max(signature.seeded) >= count else 0
    return outputs, [operands.get(place) for place in range(count)]


def test_of(example: Example, call: Call, names: tuple[str, str], options: Mapping[str, Any]) -> str | None:
    """`names` are what the test calls the two sides. None if the call is too large to spell out."""
    subject, draft, lines = example.subject, call.draft, []
    variables: list[str] = []
    if sum(math.prod(x.shape) for _, x in call.arguments.tensors()) > MAX_LITERAL_VALUES:
        return None
    for nth, source in enumerate(example.sources):
        variables.append(identifier(source.name if source.name not in (*names, *variables) else "", f"input_{nth}"))
        operand = draft.operands.get(nth) or source.operand
        lines.append(f"{variables[-1]} = {tensor_source(operand, subject.framework, subject.devices[nth])}")
    outputs, upstream = chosen_results(example, call)
    gradients = {
        nth: f"upstream_{nth}_" if f"upstream_{nth}" in variables else f"upstream_{nth}" for nth in range(len(upstream))
    }
    for nth, gradient in enumerate(upstream):
        if gradient is not None:
            lines.append(f"{gradients[nth]} = {tensor_source(gradient, subject.framework, 'cpu')}")
    sides, helpers = list(names), []

    def captured(tensor: Any) -> str:
        own = native(tensor)
        text = tensor_source(Operand(own.dtype, values_of(own), Layout()), subject.framework, "cpu")
        return f"torch.nn.Parameter({text}, {tensor.requires_grad})" if type(tensor).__name__ == "Parameter" else text

    writer = LiteralWriter(captured, {*names, *variables, "candidate", "reference"})
    if subject.conversion is not None:
        sides = ["candidate", "reference"]
        for side, name in zip(sides, names, strict=True):
            lines += [
                f"torch.manual_seed({example.seed})",
                f"{side} = {writer.call(name, *call.init)}{subject.conversion}",
            ]
    if draft.parameters:
        helpers.append(surroundings().draw_parameters)
        lines.append(f"draw_parameters({', '.join(sides)}, {list(draft.parameters)!r})")
    if draft.through is not None:
        helpers.append(draft.through)
        sides = [f"partial({draft.through.__name__}, {side})" for side in sides]
    if draft.after_other_calls:
        helpers.append(surroundings().after_other_calls)
        sides[0] = f"partial(after_other_calls, {sides[0]})"
    spelt: Arguments = call.arguments.with_tensors([Code(name) for name in variables])
    options = {**options, "grad": False if draft.forward_only else subject.grad, "kwargs": dict(spelt.kwargs)}
    options |= {"outputs": outputs, "upstream": tuple(x and Code(gradients[n]) for n, x in enumerate(upstream))}
    given = "".join(
        f", {name}={writer.spell(value)}"
        for name, value in options.items()
        if value not in (None, {}, (), []) and value is not (name in ("check_dtype", "reruns"))
    )
    lines.append(f"lastbit.assert_accurate({', '.join(sides)}, {writer.spell(tuple(spelt.args))}{given})")
    body = "\n".join(
        textwrap.fill(line, 116, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
        if "], " in line and "assert_accurate" not in line
        else line
        for line in lines
    )
    imports = ["from functools import partial"] * (draft.through is not None or draft.after_other_calls)
    imports += ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", body))
    imports += ["import lastbit", {"numpy": "import numpy as np"}.get(subject.framework, f"import {subject.framework}")]
    imports += sorted(writer.imports - set(imports))
    own = " and ".join(dict.fromkeys(name for name in names if name.isidentifier()))
    imports += [f"# Import {own} from your own code here."]
    imports += [f"# Define {name}, which was {what}" for name, what in writer.missing.items()]
    test = f"def test_hunted_call():\n{textwrap.indent(body, '    ')}\n"
    definitions = [text.rstrip() for text in (*map(quoted, helpers), *writer.definitions)]
    return "\n\n\n".join(["\n".join(imports), *definitions, test])
