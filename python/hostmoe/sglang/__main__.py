"""python -m hostmoe.sglang [--replace-kt-kernel] [ARGUMENT]... runs sglang.launch_server with those arguments."""

import os
import sys

from .. import Error
from ._stand_in import stand_in

FLAG = "--replace-kt-kernel"


def main() -> None:
    try:
        stand_in(replace=FLAG in sys.argv)
    except Error as error:
        sys.exit(f"hostmoe: {error}")
    arguments = [argument for argument in sys.argv[1:] if argument != FLAG]
    os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *arguments])


if __name__ == "__main__":
    main()
