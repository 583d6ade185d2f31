"""python -m hostmoe.sglang [ARGUMENT]... runs sglang.launch_server with those arguments, and with hostmoe."""

import os
import sys

from .. import Error
from ._stand_in import stand_in


def main() -> None:
    try:
        stand_in()
    except Error as error:
        sys.exit(f"hostmoe: {error}")
    os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *sys.argv[1:]])


if __name__ == "__main__":
    main()
