"""Small changes to a Triton function's source that might mend it. The core tries them, and keeps one that does."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lastbit._triton.frontend import Edit, numbered_lines
from lastbit._triton.state import Log

# Numbers that people type from memory.
KNOWN = (
    *(math.log2(math.e), math.log(2), math.log(10), math.e, math.pi, 2 * math.pi, math.sqrt(2), math.sqrt(0.5)),
    *(math.sqrt(2 / math.pi), math.sqrt(0.5 / math.pi), 2 / math.sqrt(math.pi), 0.044715, 3 * 0.044715, 1 / 3, 1 / 6),
)
# A literal within this share of one of them may be meant to be it.
NEAR = 0.05
FILLS = ('float("-inf")', "0.0", 'float("inf")', "1.0")
COMPARISONS = {ast.Lt: ("<=", ">"), ast.LtE: ("<", ">="), ast.Gt: (">=", "<"), ast.GtE: (">", "<="), ast.Eq: ("!=",)}
OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//", ast.BitOr: "&"}
SIBLINGS = {"exp": "exp2", "log": "log2", "sqrt": "rsqrt", "sin": "cos", "max": "min", "maximum": "minimum"}
SIBLINGS |= {other: own for own, other in SIBLINGS.items()}

# A node, and the text to put in its place.
Change = tuple[ast.expr, str]


def called(node: ast.AST) -> str:
    """The last name of the function that a node calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def argument(call: ast.Call, place: int, name: str) -> ast.expr | None:
    by_name = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[place] if place < len(call.args) else next(by_name, None)


class Source:
    """One function, with the nodes on the lines that the kernel has code for."""

    def __init__(self, function: Any, live: set[str]) -> None:
        self.lines, self.tree = list(numbered_lines(function).items()), function.parse()
        nodes = (node for statement in self.tree.body[0].body for node in ast.walk(statement))
        own = [node for node in nodes if isinstance(node, ast.expr) and node.lineno == node.end_lineno]
        self.nodes = sorted((node for node in own if self.line(node) in live), key=lambda node: node.lineno)
        self.calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call) and self.line(node) in live]
        self.parameters = [parameter.arg for parameter in self.tree.body[0].args.args]
        scope = function.get_capture_scope()
        self.tl = next((n for n, x in scope.items() if getattr(x, "__name__", "") == "triton.language"), "tl")

    def line(self, node: ast.expr) -> str:
        return self.lines[node.lineno - 1][0]

    def text(self, node: ast.expr) -> str:
        return self.lines[node.lineno - 1][1].encode()[node.col_offset : node.end_col_offset].decode()

    def operand(self, node: ast.expr) -> str:
        is_closed = isinstance(node, (ast.Name, ast.Call, ast.Subscript, ast.Attribute, ast.Constant))
        return self.text(node) if is_closed else f"({self.text(node)})"

    def edit(self, changes: Iterable[Change]) -> Edit:
        """A change of a node on several lines, or inside another that changes, is left out."""
        after: dict[int, bytes] = {}
        end = (len(self.lines) + 1, 0)
        for node, text in sorted(changes, key=lambda own: (-own[0].lineno, -(own[0].end_col_offset or 0))):
            if node.lineno == node.end_lineno and (node.lineno, node.end_col_offset or 0) <= end:
                line = after.get(node.lineno) or self.lines[node.lineno - 1][1].encode()
                after[node.lineno] = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
                end = node.lineno, node.col_offset
        changed = ((*self.lines[number - 1], text.decode()) for number, text in sorted(after.items()))
        return tuple(own for own in changed if own[1] != own[2])

    def with_keyword(self, call: ast.Call, place: int, name: str, value: str) -> Change:
        if (given := argument(call, place, name)) is not None:
            return given, value
        last = max([*call.args, *(own.value for own in call.keywords)], key=lambda own: (own.lineno, own.col_offset))
        if call.lineno == call.end_lineno:
            return call, f"{self.text(call)[:-1].rstrip(', ')}, {name}={value})"
        return last, f"{self.text(last)}, {name}={value}"

    def masks(self) -> list[str]:
        """Those that its other accesses have, and the comparisons that it names."""
        given = [argument(call, 1 + (called(call) != "load"), "mask") for call in self.accesses()]
        named = (own for own in ast.walk(self.tree) if isinstance(own, ast.Assign))
        compared = [own.targets[0] for own in named if any(isinstance(x, ast.Compare) for x in ast.walk(own.value))]
        return list(
            dict.fromkeys(self.text(own) for own in (*given, *compared) if own and own.lineno == own.end_lineno)
        )

    def accesses(self) -> list[ast.Call]:
        return [call for call in self.calls if called(call) in ("load", "store") or called(call).startswith("atomic_")]

    def with_masks(self, calls: Iterable[ast.Call]) -> Iterator[Change]:
        for call, mask in itertools.product(calls, self.masks()):
            place = 1 + (called(call) != "load")
            given = argument(call, place, "mask")
            yield self.with_keyword(call, place, "mask", f"{self.operand(given)} & ({mask})" if given else mask)
            if called(call) == "load" and len(call.args) == 1 and not call.keywords:
                yield from (self.with_keyword(call, place, "mask", f"{mask}, other={fill}") for fill in FILLS[::2])

    def fills(self) -> Iterator[Change]:
        for call, fill in itertools.product(self.calls, FILLS):
            if called(call) == "load" and argument(call, 1, "mask"):
                yield self.with_keyword(call, 2, "other", fill)
            elif called(call) in ("where", "full") and len(call.args) > 1:
                constants = (
                    own
                    for own in call.args[1:3]
                    if not any(type(x) is ast.Name and x.id != "float" for x in ast.walk(own))
                )
                yield from ((own, fill) for own in constants)

    def literals(self) -> list[tuple[ast.expr, float]]:
        return [(own, own.value) for own in self.nodes if isinstance(own, ast.Constant) and type(own.value) is float]

    def known_constants(self, scalars: Iterable[float]) -> Iterator[Change]:
        for (node, value), known in itertools.product(self.literals(), [*KNOWN, *sorted(filter(None, scalars))]):
            if 1e-7 < abs(value / known - 1) < NEAR:
                yield node, repr(known)

    def references_constants(self, constants: Sequence[float]) -> Iterator[Change]:
        for node, value in self.literals():
            others = {abs(own) for own in constants if own and value and abs(abs(own) / value - 1) > 1e-7}
            nearest = sorted(others, key=lambda own: abs(math.log(own / value)))[:2]
            yield from ((node, repr(own)) for own in nearest)

    def wider_integers(self, lines: Sequence[str]) -> Iterator[Change]:
        for node in self.nodes:
            if self.line(node) in lines and isinstance(node, ast.BinOp):
                yield from ((own, f"{self.operand(own)}.to({self.tl}.int64)") for own in (node.left, node.right))

    def comparisons(self) -> Iterator[Change]:
        for node in self.nodes:
            if isinstance(node, ast.Compare) and len(node.ops) == 1:
                left, right = self.operand(node.left), self.operand(node.comparators[0])
                yield from ((node, f"{left} {sign} {right}") for sign in COMPARISONS.get(type(node.ops[0]), ()))

    def counts(self) -> Iterator[Change]:
        """A bound, a divisor or an offset that is off by one or by a last tile."""
        addresses = [call.args[0] for call in self.accesses() if call.args]
        pointers = {re.split(r"\W", self.text(own))[0] for own in addresses}
        for node in self.nodes:
            if isinstance(node, ast.BinOp):
                if isinstance(node.op, ast.FloorDiv):
                    yield node, f"{self.tl}.cdiv({self.text(node.left)}, {self.text(node.right)})"
                if isinstance(node.op, (ast.Add, ast.Sub)) and isinstance(node.right, ast.Constant):
                    yield node, self.operand(node.left)
                if isinstance(node.op, ast.Div) and self.text(node.right) in self.parameters:
                    others = (name for name in self.parameters if name not in pointers)
                    yield from (
                        (node.right, own) for own in (f"({self.text(node.right)} - 1)", *itertools.islice(others, 6))
                    )
        for call in self.calls:
            if called(call) in ("range", "static_range"):
                yield from ((own, f"{self.operand(own)} {step}") for own in call.args[:2] for step in ("+ 1", "- 1"))

    def operations(self) -> Iterator[Change]:
        for node in self.nodes:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node) in SIBLINGS:
                yield node.func, f"{self.text(node.func.value)}.{SIBLINGS[called(node)]}"
            elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
                yield node, self.operand(node.operand)
            elif isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
                yield node, f"{self.operand(node.left)} {OPERATORS[type(node.op)]} {self.operand(node.right)}"

    def names(self) -> Iterator[Change]:
        """Another parameter with a like name, such as the stride of another axis."""

        def likeness(own: str, other: str) -> int:
            return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(own, other, strict=False))])

        for node in self.nodes:
            if isinstance(node, ast.Name) and (name := node.id) in self.parameters:
                others = [
                    own
                    for own in self.parameters
                    if own != name and (likeness(own, name) > 2 or len(own) == len(name) == 1)
                ]
                yield from ((node, own) for own in sorted(others, key=lambda own: -likeness(own, name))[:3])

    def dtypes(self) -> list[ast.expr]:
        """Where it names the dtype of a cast, or of a new block."""
        places = {"to": 0, "cast": 1, "zeros": 1, "full": 2}
        found = (argument(call, places[called(call)], "dtype") for call in self.calls if called(call) in places)
        return [own for own in found if own is not None and "int" not in self.text(own)]

    def wider_floats(self, lines: Sequence[str]) -> Iterator[Sequence[Change]]:
        single, double = f"{self.tl}.float32", f"{self.tl}.float64"
        narrow = [own for own in self.dtypes() if self.text(own) not in (single, double)]
        dots = [call for call in self.calls if called(call) == "dot" and self.line(call) in lines]
        yield [self.with_keyword(call, 3, "input_precision", '"ieee"') for call in dots]
        yield from ([(own, single)] for own in sorted(narrow, key=lambda own: self.line(own) not in lines))
        loads = [call for call in self.calls if called(call) == "load"]
        inner = [
            call.args[0]
            for call in self.calls
            if self.line(call) in lines and called(call) in ("sum", "cumsum") and call.args
        ]
        yield from ([(own, f"{self.operand(own)}.to({single})")] for own in (*inner, *loads))
        yield [(own, single) for own in narrow]
        yield from ([(own, double)] for own in self.dtypes() if own not in narrow)
        yield from ([(own, f"{self.text(own)}.to({double})")] for own in loads)


def edits_for(log: Log, trouble: dict[str, Any]) -> list[Edit]:
    """`trouble` is the core's `Trouble`. The likeliest come first."""
    live = {line for kernel in log.kernels for line in kernel.native.lines}
    functions = {id(function): function for kernel in log.kernels for function in kernel.functions}
    sources = [Source(function, live) for function in functions.values()]

    def kinds(own: Source) -> list[Iterable[Change]]:
        if trouble["kind"] == "bounds":
            faulty = [call for call in own.accesses() if own.line(call) == trouble["line"]]
            return [own.comparisons(), own.with_masks(faulty), own.counts(), own.names()]
        unmasked = [call for call in own.accesses() if not argument(call, 1 + (called(call) != "load"), "mask")]
        likely = [
            own.known_constants(log.scalars),
            own.wider_integers(trouble["overflows"]),
            own.fills(),
            own.comparisons(),
        ]
        others = [own.counts(), own.with_masks(unmasked), own.operations(), own.names()]
        return [*likely, own.references_constants(trouble["constants"]), *others]

    if trouble["kind"] == "digits":
        guilty = [own for own in sources if any(line in trouble["lines"] for line, _ in own.lines)]
        edits = [own.edit(changes) for own in guilty for changes in own.wider_floats(trouble["lines"])]
    else:
        by_kind = zip(*map(kinds, sources), strict=True)
        edits = [
            own.edit([change]) for kind in by_kind for own, all in zip(sources, kind, strict=True) for change in all
        ]
    return [edit for edit in dict.fromkeys(edits) if edit]
