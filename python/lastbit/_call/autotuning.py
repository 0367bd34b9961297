"""Stops Triton's autotuner from timing its configurations for the dtypes and shapes that lastbit makes up.

Triton has no switch for that, so for a while `Autotuner.run` is replaced. The tests run the real class.
"""

from __future__ import annotations

import contextlib
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

from lastbit._call.patches import Patches, patch_methods

# Triton raises these before a launch, for a configuration that does not fit the call.
UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    attributes = vars(owner)
    earlier = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(earlier)


def run_untuned(tuner: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A new key gets the latest tuned configuration that fits, or else the first in the list. It is not stored."""
    if not isinstance(tuner.cache, dict):
        return run(tuner, *args, **kwargs)
    tuned, unfit, offered = list(reversed(tuner.cache.values())), list[Any](), list[Any]()

    def rank(*_: Any, config: Any, **__: Any) -> list[int]:
        """In place of the configuration's times."""
        offered.append(config)
        return [config in unfit, tuned.index(config) if config in tuned else len(tuned)]

    while True:
        chosen: dict[Any, Any] = {}
        cache = ChainMap(chosen, tuner.cache)
        try:
            # The hook would clear the arguments that timing has written to.
            with replaced(tuner, cache=cache, cache_results=False, _bench=rank, pre_hook=lambda *_, **__: None):
                return run(tuner, *args, **kwargs)
        except Exception as error:
            unfit += chosen.values()
            if type(error).__name__ not in UNFIT or all(config in unfit for config in offered):
                raise


def install(undo: contextlib.ExitStack) -> None:
    if (kind := getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)) is not None:
        patch_methods(undo, [(kind, "run", run_untuned)])


UNTUNED = Patches(install)
