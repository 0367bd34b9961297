import contextlib
import io
import os
import sys
import warnings
from typing import TextIO

from lastbit import _native
from lastbit._worker.case import PreparedCase
from lastbit._worker.imports import FRAMEWORKS, imports

STREAMS = {"stdin": 0, "stdout": 1, "stderr": 2}


class Host:
    prepare = PreparedCase

    def detach_streams(self) -> None:
        """From here on, whatever is printed goes to the error stream, and nothing can be read."""
        errors = os.dup(2)
        self.targets = [os.open(os.devnull, os.O_RDONLY), errors, errors]
        self.streams: dict[str, TextIO] = {name: getattr(sys, name) for name in STREAMS}
        self.restore_streams()

    def restore_streams(self) -> None:
        """What one implementation closes or redirects, the next one must find open."""
        for name, stream in self.streams.items():
            with contextlib.suppress(ValueError):
                if getattr(sys, name, None) is stream and not stream.closed:
                    continue
            os.dup2(self.targets[number := STREAMS[name]], number)
            raw = io.FileIO(number, "w" if number else "r", closefd=False)
            self.streams[name] = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            setattr(sys, name, self.streams[name])
            setattr(sys, f"__{name}__", self.streams[name])
        # Last, since a stream that was dropped above may have closed its descriptor.
        for number, target in enumerate(self.targets):
            os.dup2(target, number)

    def enter(self, file: str | None) -> None:
        imports().enter(file)

    def leave(self) -> list[str]:
        self.restore_streams()
        fresh, imports().fresh = imports().fresh, []
        return fresh

    def versions(self) -> list[tuple[str, str]]:
        loaded = [
            (name, str(getattr(sys.modules[name], "__version__", ""))) for name in FRAMEWORKS if name in sys.modules
        ]
        return [("python", sys.version.split()[0]), *loaded]


warnings.simplefilter("ignore")
_native.serve(Host())
