"""Turns on the plug-in for upstream SGLang, and makes `import kt_kernel` find hostmoe for the fork."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

from .. import Error

FOLDER = Path(__file__).absolute().parent.parent / "_stand_in"


def turn_on_plugin() -> None:
    found = importlib.util.find_spec("sglang")
    has_plugins = found and found.origin and (Path(found.origin).parent / "srt/plugins/hook_registry.py").exists()
    if has_plugins and not importlib.metadata.entry_points(group="sglang.srt.plugins", name="hostmoe"):
        raise Error("SGLang cannot find hostmoe's plug-in: install hostmoe with pip", kind="invalid_argument")
    os.environ["HOSTMOE_SGLANG"] = "1"
    if allowed := os.environ.get("SGLANG_PLUGINS"):
        os.environ["SGLANG_PLUGINS"] = ",".join(dict.fromkeys([*allowed.split(","), "hostmoe"]))


def stand_in(*, replace: bool = True) -> None:
    """Applies to this process and to those that it starts. It hides an installed kt-kernel, unless told not to."""
    found = importlib.util.find_spec("kt_kernel")
    if found is not None and found.origin != str(FOLDER / "kt_kernel/__init__.py"):
        if "kt_kernel" in sys.modules:
            raise Error(
                "kt_kernel is already imported: call stand_in() before importing it or SGLang", kind="invalid_argument"
            )
        if not replace:
            raise Error(f"kt-kernel is installed at {found.origin}, and replace is False", kind="invalid_argument")
    turn_on_plugin()
    # By path, and not in sys.modules, since SGLang's schedulers are fresh interpreters.
    sys.path[:] = [str(FOLDER), *(entry for entry in sys.path if entry != str(FOLDER))]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [str(FOLDER), *inherited])))
