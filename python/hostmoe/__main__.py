"""The hostmoe command."""

import os
import signal
import sys
from pathlib import Path

from . import _core


def main() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and the command would inherit that
    os.execv(Path(_core.__file__).parent / "bin/hostmoe", ["hostmoe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
