"""Makes `import kt_kernel` find hostmoe."""

import importlib.util
import os
import sys
from pathlib import Path

from .. import Error

FOLDER = Path(__file__).absolute().parent.parent / "_stand_in"


def stand_in(*, replace: bool = False) -> None:
    """Applies to this process and to those that it starts. An installed kt-kernel is hidden only with `replace`."""
    found = importlib.util.find_spec("kt_kernel")
    if found is not None and found.origin != str(FOLDER / "kt_kernel/__init__.py"):
        if "kt_kernel" in sys.modules:
            raise Error(
                "kt_kernel is already imported: call stand_in() before importing it or SGLang", kind="invalid_argument"
            )
        if not replace:
            raise Error(
                f"kt-kernel is installed at {found.origin}: uninstall it, or hide it with replace=True "
                "(--replace-kt-kernel on the command line)",
                kind="invalid_argument",
            )
    # By path, and not in sys.modules, since SGLang's schedulers are fresh interpreters.
    sys.path[:] = [str(FOLDER), *(entry for entry in sys.path if entry != str(FOLDER))]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [str(FOLDER), *inherited])))
