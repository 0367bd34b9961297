"""`lastbit locate`, which the command line starts with its options as JSON."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

import lastbit
from lastbit import _native
from lastbit._models.calls import described
from lastbit._models.dumps import Dump
from lastbit._models.values import viewed
from lastbit._results.records import SESSION
from lastbit._worker import files

# Added to the exit status, which tells it from Python's own failures.
FINISHED = 10


def seeded(seed: int, function: Any, *arguments: Any) -> Any:
    if "paddle" in sys.modules:
        importlib.import_module("paddle").seed(seed)
    return files.seeded(seed, function, *arguments)


def run_file(path: str, seed: int) -> Any:
    try:
        return seeded(seed, files.load, path)
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == os.path.abspath(path)]
        raise ValueError(f"{path}{f':{frames[-1].lineno}' if frames else ''}: {described(error)}") from error


def model_in(path: str, classes: tuple[str, ...], original: Any, seed: int) -> Any:
    """A file's `model` as it is, or an instance of its class in eval mode."""
    file = run_file(path, seed)
    kind = next((getattr(file, name) for name in classes if hasattr(file, name)), None)
    if hasattr(file, "model") and hasattr(file.model, "forward"):
        return file.model
    if kind is None:
        raise ValueError(f"{path} defines no `model`, and no class {' or '.join(classes)}")
    settings = seeded(seed, getattr(file, "get_init_inputs", getattr(original, "get_init_inputs", tuple)))
    model = seeded(seed, kind, *settings)
    if hasattr(model, "eval"):
        model.eval()
    device = files.device_of(path, "torch") if isinstance(model, torch.nn.Module) and file is not original else "cpu"
    return model if device == "cpu" else model.to(device)


def inputs_of(options: dict[str, Any], original: Any) -> Any:
    if options["inputs"]:
        saved = {name: viewed(x) for name, x in _native.read_tensors(options["inputs"])}
        numbers = {name: name.rpartition("_")[2] or "0" for name in saved}
        if len(saved) == 1 or all(number.isdigit() for number in numbers.values()):
            return tuple(saved[name] for name in sorted(saved, key=lambda name: numbers[name].zfill(9)))
        return saved
    if os.path.isdir(options["port"]) and Dump.holds_the_model(Path(options["port"])):
        return None
    if hasattr(original, "get_inputs"):
        return seeded(options["seed"], original.get_inputs)
    if not hasattr(original, "inputs"):
        raise ValueError(f"{options['original']} defines no get_inputs() or `inputs`: add one, or give --inputs FILE")
    return original.inputs


def main(options: dict[str, Any]) -> int:
    seed, port, SESSION.strict = options["seed"], options["port"], options["strict"]
    file = run_file(options["original"], seed)
    original, inputs = model_in(options["original"], ("Model",), file, seed), inputs_of(options, file)
    port = port if os.path.isdir(port) else model_in(port, ("ModelNew", "Model"), file, seed)
    mapping, explain = dict(options["mapping"]), options["explain"]
    chosen = {name: options[name] for name in ("only", "skip", "precision")}
    where = lastbit.locate(port, original, inputs, options["grad"], mapping=mapping, explain=explain, **chosen)
    print(f"{where!r}\n\nReport: {where.save(options['out'])}")
    return int(not where.passed)


if __name__ == "__main__":
    try:
        status = main(json.loads(sys.argv[1]))
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT - FINISHED
    except Exception as error:
        is_ours = isinstance(error, (ValueError, TypeError, OSError))
        print(f"lastbit: {error if is_ours else described(error)}", file=sys.stderr)
        status = 2
    sys.exit(FINISHED + status)
