"""The `lastbit` command."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from lastbit import _native


def main(arguments: Sequence[str] | None = None) -> int:
    # Python's own handler would only act once the command is over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(list(sys.argv[1:] if arguments is None else arguments), sys.executable)


if __name__ == "__main__":
    sys.exit(main())
