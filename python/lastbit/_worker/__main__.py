import os
import sys
import warnings

from lastbit import _native
from lastbit._worker.case import PreparedCase

FRAMEWORKS = ("torch", "torch_npu", "triton", "paddle", "numpy")


class Host:
    prepare = PreparedCase

    def detach_streams(self) -> None:
        """From here on, whatever is printed goes to the error stream, and nothing can be read."""
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def versions(self) -> list[tuple[str, str]]:
        loaded = [
            (name, str(getattr(sys.modules[name], "__version__", ""))) for name in FRAMEWORKS if name in sys.modules
        ]
        return [("python", sys.version.split()[0]), *loaded]


warnings.simplefilter("ignore")
_native.serve(Host())
