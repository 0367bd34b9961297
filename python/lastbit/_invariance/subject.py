"""The user's function or model and its example, as calls with other rows, other lengths, padding and a cache."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lastbit import _adapters
from lastbit._adapters.torch_adapter import to_native
from lastbit._call.arguments import Arguments, is_named, is_tensor, name_of, outputs_of, positional_names
from lastbit._invariance.batches import Batched, Tensors, chosen, learnt
from lastbit._invariance.variations import Window
from lastbit._models.values import on_host

# Some calls that together compute a row, in order. Each gets the result of the one before.
Calls = list[tuple[Window, Callable[[Any], Any]]]

PADDINGS = (1, 7, 32)
DECODED = 4


def cache_argument(function: Any, names: Sequence[str]) -> str | None:
    """Of a causal model of Hugging Face that gets nothing but tokens. Releases have other names for it."""
    config = getattr(function, "config", None)
    if not any(kind.__module__.startswith("transformers.") for kind in type(function).__mro__) or config is None:
        return None
    is_causal = any(getattr(module, "is_causal", False) for module in function.modules()) or function.can_generate()
    has_tokens = "input_ids" in names and {"input_ids", "attention_mask"}.issuperset(names)
    if not (is_causal and has_tokens) or getattr(config, "is_encoder_decoder", False):
        return None
    parameters = inspect.signature(function.forward).parameters
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), None)


class Subject:
    def __init__(self, function: Any, arguments: Arguments, sequence: int | None, hold: Sequence[str]) -> None:
        self.function, self.arguments = function, arguments
        given = arguments.tensors(positional_names(function))
        for name in hold:
            if not any(is_named(path, name) for path, _ in given):
                raise ValueError(
                    f"hold names {name!r}, but the tensors are {', '.join(name_of(path) for path, _ in given)}"
                )
        self.given = {name_of(path): x for path, x in given}
        free = [name_of(path) for path, x in given if len(x.shape) and not any(is_named(path, name) for name in hold)]
        if not free or 0 in self.given[free[0]].shape:
            raise ValueError("there is no batch to vary: the first tensor that is not held must have rows")
        tensors = {name: x.detach() if isinstance(x := self.given[name], torch.Tensor) else on_host(x) for name in free}
        self.cache = cache_argument(function, list(self.given)) or ""
        self.has_cache = bool(self.cache)
        self.first = "input_ids" if self.has_cache else free[0]
        self.tensors: Tensors = {self.first: tensors[self.first]} | tensors
        lead = self.tensors[self.first]
        if sequence is not None and not (isinstance(sequence, int) and -lead.ndim <= sequence < lead.ndim):
            raise ValueError(f"sequence is {sequence!r}, but {self.first} has the axes 0 to {lead.ndim - 1}")
        masks = (
            name for name, x in self.tensors.items() if "mask" in name and not x.is_floating_point() and x.ndim == 2
        )
        self.mask = next(
            (name for name in masks if self.tensors[name].shape == lead.shape[:2] and name != self.first), None
        )
        # A model with a mask and no cache may look at later tokens, as an encoder does.
        self.is_causal = self.has_cache or (sequence is not None and not (self.mask and hasattr(function, "config")))
        self.sequence = (1 if self.has_cache or self.mask else None) if sequence is None else sequence % lead.ndim
        # With the tokens first, there is a batch only if two more axes follow.
        self.axis = 0 if self.sequence != 0 else 1 if lead.ndim > 2 else None
        self.notes: list[str] = []
        if self.sequence is None and lead.ndim > 1 + lead.is_floating_point():
            self.notes.append("Only the batch was varied. If an axis holds tokens, give it as `sequence`.")
        outputs = self.outputs({name: x.clone() for name, x in self.tensors.items()})
        self.batched: Batched | None = (
            None if self.axis is None else learnt(self.outputs, self.tensors, self.axis, outputs)
        )
        if self.batched and (others := [x for x in outputs if x not in self.batched.output_axes]):
            self.notes.append(f"Not compared, since they have no batch axis: {', '.join(others)}.")

    @property
    def label(self) -> str:
        return f"{self.first}.shape[{self.axis}]"

    @property
    def length(self) -> int:
        return 1 if self.sequence is None else self.tensors[self.first].shape[self.sequence]

    def call_with(self, tensors: Tensors, **more: Any) -> Arguments:
        def own(name: str, usual: Any) -> Any:
            if name not in tensors or isinstance(usual, torch.Tensor):
                return tensors.get(name, usual)
            adapter = _adapters.adapter_of(usual)
            return adapter.from_native(to_native(tensors[name]), adapter.device(usual))

        call = self.arguments.with_tensors([own(name, x) for name, x in self.given.items()])
        return Arguments(call.args, {**call.kwargs, **more})

    def result(self, tensors: Tensors, **more: Any) -> Any:
        call = self.call_with({name: x.clone() if name == self.first else x for name, x in tensors.items()}, **more)
        return self.function(*call.args, **call.kwargs)

    def outputs(self, tensors: Tensors, _size: int = 0) -> Tensors:
        """What it returns, or else its arguments, which it then changes in place."""
        call = self.call_with(tensors)
        results = outputs_of(self.function(*call.args, **call.kwargs), is_lenient=True)
        results = results or [(name_of(path), x) for path, x in call.tensors(positional_names(self.function))]
        return {
            name: y if isinstance(y, torch.Tensor) else on_host(y)
            for name, y in results
            if is_tensor(y) and not (self.cache and name.startswith(f"output_{self.cache}"))
        }

    def batch(self, size: int) -> Tensors:
        """Beyond two rows, the last is the first again."""
        assert self.batched is not None
        rows = self.batched.drawn(size, torch.Generator().manual_seed(0))
        return self.batched.tensors(chosen(rows, torch.arange(size) % max(size - 1, 2)))

    @functools.cached_property
    def takes_one_row(self) -> bool:
        return self.batched is not None and self.batched(chosen(self.batched.rows, slice(1))) is not None

    def rows(self, count: int) -> Iterator[Tensors]:
        """Batches of one row each, without padding. Or else the example."""
        if self.batched is None or not self.takes_one_row:
            yield self.tensors
            return
        rows = self.batched.drawn(count, torch.Generator().manual_seed(0))
        for nth in range(count):
            row = self.batched.tensors({name: x[nth : nth + 1] for name, x in rows.items()})
            places = self.is_token(row).nonzero()[:, 1] if self.mask in row else None
            if places is None or len(places):
                yield row if places is None else self.tokens(row, places)

    def is_token(self, tensors: Tensors) -> torch.Tensor:
        assert self.mask is not None
        return (tensors[self.mask] != 0) != ("padding" in self.mask)

    @functools.cached_property
    def token_axes(self) -> dict[str, list[int]]:
        """The axes that are as long as the sequence: those of the batched tensors, or else all."""
        assert self.sequence is not None
        batched, sequence = self.batched.axes if self.batched else {self.first: -1}, self.sequence
        every = {
            name: [n for n, size in enumerate(x.shape) if size == self.length and n != batched.get(name)]
            for name, x in self.tensors.items()
        }
        every[self.first] = [sequence]
        options = [
            {name: [sequence] for name in batched if sequence in every[name]},
            {name: own[:1] for name, own in every.items() if name in batched},
            {name: own[:1] for name, own in every.items()},
            every,
        ]
        for axes in options if self.length > 1 else ():
            with contextlib.suppress(Exception):
                self.outputs(cut(self.tensors, axes, torch.arange(self.length - 1)))
                return axes
        return options[0]

    def tokens(self, row: Tensors, places: torch.Tensor) -> Tensors:
        return cut(self.tensors | row, self.token_axes, places)

    def length_of(self, row: Tensors) -> int:
        return 1 if self.sequence is None else row[self.first].shape[self.sequence]

    def prefix(self, row: Tensors, end: int) -> Calls:
        return [(Window(self.length_of(row), span=(0, end)), lambda _: self.run(self.tokens(row, torch.arange(end))))]

    def run(self, tensors: Tensors, **more: Any) -> Any:
        """The model's own result where it has a cache in it."""
        return (
            self.result(tensors, **more)
            if self.has_cache
            else self.outputs({name: x.clone() for name, x in tensors.items()})
        )

    def among_others(self, row: Tensors, size: int) -> Calls:
        assert self.batched is not None
        others = self.batch(size + 1)
        if self.sequence is not None and self.length_of(row) != self.length:
            others = self.tokens(others, torch.arange(self.length_of(row)))
        tensors = row | {
            name: torch.cat((others[name].narrow(axis, 1, size - 1), row[name]), axis)
            for name, axis in self.batched.axes.items()
        }
        if self.mask in self.batched.axes and self.mask is not None:
            tensors[self.mask] = row[self.mask].expand(size, -1)
        return [(Window(size=size, place=size - 1), lambda _: self.run(tensors))]

    def padded(self, row: Tensors, before: int, after: int) -> Calls:
        length, more = self.length_of(row), {}
        places = torch.arange(-before, length + after)
        tensors, is_token = (
            self.tokens(row, places % length),
            ((places >= 0) & (places < length))[None].to(row[self.first].device),
        )
        if self.mask is None:
            more["attention_mask"] = is_token.long()
        else:
            tensors[self.mask] = (is_token != ("padding" in self.mask)).to(row[self.mask].dtype)
        if before:
            more["position_ids"] = places.clamp(min=0)[None].to(is_token.device)
        return [(Window(length, padding=(before, after)), lambda _: self.run(tensors, **more))]

    def paddings(self, row: Tensors) -> Iterator[tuple[str, Calls]]:
        for count in PADDINGS if self.takes_one_row and (self.has_cache or self.mask) else ():
            yield "padding follows the row", self.padded(row, 0, count)
            if self.has_cache and "position_ids" in inspect.signature(self.function.forward).parameters:
                yield "padding precedes the row", self.padded(row, count, 0)

    def with_cache(self, earlier: Any) -> dict[str, Any]:
        """The arguments that go on from an earlier result."""
        return {"use_cache": True, "return_dict": True, self.cache: earlier and earlier[self.cache]}

    def in_steps(self, row: Tensors, ends: Sequence[int]) -> Calls:
        def step(start: int, end: int, earlier: Any) -> Any:
            tensors = self.tokens(row, torch.arange(end))
            tensors[self.first] = tensors[self.first][:, start:]
            return self.result(tensors, **self.with_cache(earlier))

        spans = zip((0, *ends), ends, strict=False)
        return [(Window(self.length_of(row), span=span), functools.partial(step, *span)) for span in spans]

    def cached(self, row: Tensors) -> Iterator[tuple[str, Calls]]:
        length = self.length_of(row)
        if self.has_cache and length > 1:
            yield "it decodes with a cache", self.in_steps(row, range(max(length - DECODED, 1), length + 1))
        if self.has_cache and length > 3:
            yield "the prefill is cut in two", self.in_steps(row, (length // 2 + (length > 5), length))

    def decode_step(self, size: int) -> Arguments:
        """A call that gives each row of a batch one more token."""
        tensors = self.tokens(self.batch(size), torch.arange(min(self.length, 32)))
        tensors |= {self.mask: torch.ones_like(tensors[self.mask])} if self.mask else {}
        prefill = self.result(tensors, **self.with_cache(None))
        tensors |= {self.mask: F.pad(tensors[self.mask], (0, 1), value=1)} if self.mask else {}
        return self.call_with(tensors | {self.first: tensors[self.first][:, -1:]}, **self.with_cache(prefill))


def cut(tensors: Tensors, axes: dict[str, list[int]], places: torch.Tensor) -> Tensors:
    tensors = dict(tensors)
    for name, own in axes.items():
        for axis in own:
            tensors[name] = tensors[name].index_select(axis, places.to(tensors[name].device))
    return tensors
