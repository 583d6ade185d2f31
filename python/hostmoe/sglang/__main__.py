"""python -m hostmoe.sglang [ARGUMENT]... runs sglang.launch_server with those arguments, and with hostmoe."""

import os
import sys

from .. import Error
from ._stand_in import stand_in


def main() -> None:
    try:
        stand_in(replace=True)
    except Error as error:
        sys.exit(f"hostmoe: {error}")
    arguments = [argument for argument in sys.argv[1:] if argument != "--replace-kt-kernel"]  # It is the default.
    os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *arguments])


if __name__ == "__main__":
    main()
