"""The hostmoe command. `hostmoe exec` passes this process on to a program, so what Python changed is undone first."""

import os
import signal
import sys
from pathlib import Path

from . import _affinity, _core


def first_environment() -> dict[bytes, bytes]:
    """The variables that the process began with. In the C locale, Python has set LC_CTYPE since."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}


def main() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and keeps no record of what they were.
    if os.sched_getaffinity(0) != _affinity.BEFORE_IMPORT:
        os.sched_setaffinity(0, _affinity.BEFORE_IMPORT)
    os.execve(Path(_core.__file__).parent / "bin/hostmoe", ["hostmoe", *sys.argv[1:]], first_environment())


if __name__ == "__main__":
    main()
