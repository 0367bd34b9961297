"""A port that ran elsewhere: a folder that msprobe or `lastbit.record` wrote."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lastbit import _native
from lastbit._call.arguments import Arguments
from lastbit._models.calls import RETURNED, Call, described, named, split
from lastbit._models.sides import Model, Side, is_within, joined
from lastbit._models.values import Store, Stored, found, mapped

KEY = re.compile(r"(?:Module|Cell)\.(?:(?P<path>.*)\.)?(?P<kind>[^.]+)\.forward\.\d+")

# Module calls may nest this deep. A tensor's view may show this many bytes more than its file has.
MAX_DEPTH = 128
MAX_EXPANSION = 1 << 30


def dump_file(folder: Path) -> Path:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is no folder of dumps")
    files = [folder / "dump.json"] if (folder / "dump.json").is_file() else sorted(folder.rglob("dump.json"))
    if len(files) != 1:
        several = f"{len(files)} dumps: name one, such as {files[0].parent}" if files else "no dump.json"
        raise ValueError(f"{folder} holds {several}")
    return files[0]


def read_json(path: Path) -> dict[str, Any]:
    text = _native.dump_text(path)
    try:
        contents = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; a dump is complete only once its recorder has stopped") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path}: it holds no JSON object")
    return contents


class Dump(Side):
    def __init__(self, folder: Path, original: Model) -> None:
        super().__init__()
        self.file, self.names = dump_file(folder), original.names
        self.known: dict[Any, Stored] = {}
        self.missing: list[str] = []
        self.weights: dict[str, Stored] = {}
        data = read_json(self.file).get("data")
        entries = data.items() if isinstance(data, dict) else ()
        calls = {key: self.call(key, entry) for key, entry in entries if KEY.fullmatch(key) and isinstance(entry, dict)}
        if not calls:
            raise ValueError(f"{self.file}: it records no module; msprobe needs the level L0 or mix")
        if not any(call.outputs for call in calls.values()):
            why = next((call.obstacle for call in calls.values() if call.obstacle), "no module returns one")
            raise ValueError(f"{self.file}: it holds no tensors ({why}); msprobe needs the task tensor")
        self.root, self.has_root = self.tree(calls)
        results = Counter(x.dtype for call in calls.values() for x in call.outputs.values() if x.is_float)
        usual = next((dtype for dtype, _ in results.most_common(1)), None)
        self.dtype = self.dtype or usual
        # msprobe does not say whether autocast was on. Then float32 weights give narrower results.
        narrow = next((dtype for dtype in results if dtype is not None and dtype.itemsize == 2), None)
        linear = (call for call in calls.values() if re.match("Linear|Conv", self.kinds[call.path]))
        dtypes = {x.dtype for call in linear for x in call.outputs.values()}
        if self.dtype == torch.float32 and narrow is not None and dtypes == {narrow}:
            for call in self.root.walk():
                call.autocast = call.autocast or ("cpu", narrow)

    @staticmethod
    def holds_the_model(folder: Path) -> bool:
        """Whether the model's own call is recorded, and with it the inputs."""
        data = read_json(dump_file(folder)).get("data")
        keys = map(KEY.fullmatch, data if isinstance(data, dict) else ())
        return any(key is not None and not key["path"] for key in keys)

    def weight(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self.weights[name].load()
        return tensor

    def tensor(self, entry: Mapping[str, Any]) -> Stored | None:
        if not isinstance(entry.get("data_name"), str) or entry["data_name"] == "-1":
            self.missing.append("only statistics of a tensor")
            return None
        path = self.file.with_name("dump_tensor_data") / Path(entry["data_name"]).name

        def load() -> torch.Tensor:
            if path.suffix == ".npy":
                return torch.from_numpy(np.load(path))
            tensor: torch.Tensor = torch.load(path, map_location="cpu", weights_only=True).detach()
            return tensor

        try:
            value = load()
            if value.numel() * value.itemsize > path.stat().st_size + MAX_EXPANSION:
                raise ValueError(f"its shape {list(value.shape)} is far larger than its file")
            digest = hashlib.sha256(value.reshape(-1).contiguous().view(torch.uint8).numpy().data).digest()
        except Exception as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {described(error)}"
            self.missing.append(f"{path.name} {cause}")
            return None
        if list(value.shape) != entry.get("shape", list(value.shape)):
            self.missing.append(f"{path.name} has shape {list(value.shape)}, not {entry['shape']}")
            return None
        # A tensor that is passed along is saved again each time.
        stored = Stored(None if value.is_complex() else value.dtype, tuple(value.shape), load)
        return self.known.setdefault((value.dtype, stored.shape, digest), stored)

    def decoded(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.decoded, value))
        if not isinstance(value, dict):
            return None
        if not isinstance(value.get("type"), str):
            return {key: self.decoded(item) for key, item in value.items()}
        # Also a subclass, such as `DTensor`.
        return self.tensor(value) if value["type"].endswith("Tensor") else value.get("value")

    def call(self, key: str, entry: Mapping[str, Any]) -> Call:
        parts = KEY.fullmatch(key)
        assert parts is not None
        path, self.missing = ".".join(x for x in (parts["path"] or "").split(".") if x != "_orig_mod"), []
        self.kinds[path] = parts["kind"]
        weights = found(self.decoded(entry.get("parameters")))
        self.weights |= {joined(path, name): x for name, x in weights.items()}
        # Without its weights a module can still be judged.
        self.missing = []
        args, kwargs, results = (self.decoded(entry.get(name)) for name in ("input_args", "input_kwargs", "output"))
        args = args if isinstance(args, tuple) else ()
        call = Call(path, positional=len(args))
        call.arguments = named(self.names.get(path, ()), args, kwargs if isinstance(kwargs, dict) else {})
        call.returned = results[0] if isinstance(results, tuple) and len(results) == 1 else results
        call.inputs, call.outputs = found(call.arguments), found(call.returned, RETURNED)
        if self.missing or results is None:
            call.obstacle = f"the dump is partial: {self.missing[0] if self.missing else 'it has no result'}"
        if (dtype := entry.get("autocast")) in ("torch.bfloat16", "torch.float16"):
            call.autocast = ("cpu", getattr(torch, dtype.removeprefix("torch.")))
        return call

    def tree(self, calls: dict[str, Call]) -> tuple[Call, bool]:
        """A module's entry follows those of the calls inside it. Also whether the model itself has one."""
        hierarchy = self.file.with_name("construct.json")
        parents = read_json(hierarchy) if hierarchy.is_file() else {}
        waiting: list[tuple[str, Call]] = []
        depths = dict.fromkeys(calls, 1)
        for key, call in calls.items():
            while waiting:
                inner, child = waiting[-1]
                parent = parents.get(inner)
                parent = parent[0] if isinstance(parent, list) and parent else parent
                is_below = child.path != call.path and is_within(child.path, call.path)
                if not (parent == key if isinstance(parent, str) and parent in calls else is_below):
                    break
                call.children.insert(0, waiting.pop()[1])
                depths[key] = max(depths[key], depths[inner] + 1)
            if depths[key] > MAX_DEPTH:
                raise ValueError(f"{self.file}: its module calls nest deeper than {MAX_DEPTH} levels")
            waiting.append((key, call))
        roots = [call for _, call in waiting if not call.path]
        if len(roots) > 1:
            raise ValueError(f"{self.file}: it records {len(roots)} calls of the model; record one")
        root = roots[0] if roots else Call("", children=[call for _, call in waiting])
        self.kinds.setdefault("", "")
        return timed(root), bool(roots)

    def arguments(self, given: Arguments | None, store: Store) -> Arguments:
        """The model's inputs: the caller's, or else the recorded ones."""
        root = self.root
        if given is None:
            if not self.has_root or root.obstacle:
                raise ValueError(f"{self.file}: it does not hold the model's own inputs, so give them")
            return Arguments(*split(mapped(root.arguments, lambda _, stored: stored.load()), root.positional))
        if not self.has_root:

            def stored(name: str, x: torch.Tensor) -> Stored:
                return store.put(name, x.to(self.dtype) if x.is_floating_point() and self.dtype else x)

            root.arguments = mapped(named(self.names[""], given.args, dict(given.kwargs)), stored)
            root.inputs, root.is_unrecorded = found(root.arguments), True
        return given


def timed(root: Call) -> Call:
    """Numbers the calls as a recording does."""
    clock, counts = itertools.count(), Counter[str]()

    def visit(call: Call) -> None:
        call.start, call.nth = next(clock), counts[call.path]
        counts[call.path] += 1
        for child in call.children:
            visit(child)
        call.end = next(clock)

    visit(root)
    return root
