"""The hostmoe command. `hostmoe exec` passes this process on to a program, so what Python changed is undone first."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import Error, _affinity, _core

PROGRAM = Path(_core.__file__).parent / "bin/hostmoe"
HUB_NAME = re.compile(
    r"(?:https://(?:huggingface|hf)\.co/)?((\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?<!\.json)(?::([\w.-]+))?)"
)


def first_environment() -> dict[bytes, bytes]:
    """The variables that the process began with. In the C locale, Python has set LC_CTYPE since."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}


def plan_from_hub(words: list[str], named: re.Match[str]) -> int:
    from ._headers import fetch_headers  # The hub's client takes long to import.

    name, repository, quant = named.groups("")
    with tempfile.TemporaryDirectory(prefix="hostmoe-headers-") as folder:
        try:
            gguf = fetch_headers(repository, quant, Path(folder))
        except Error as error:
            sys.exit(f"hostmoe: {error}")
        except Exception as error:  # The client's versions differ in what they raise for the network.
            sys.exit(f"hostmoe: {name} is no file or folder here, and the hub does not give it: {error}")
        headers = str(Path(folder, Path(gguf or "").name))
        origin = ["--hub-name", repository, *(["--hub-file", gguf] if gguf else [])]
        command = [str(PROGRAM), words[0], *origin, *(headers if word == named[0] else word for word in words[1:])]
        result = subprocess.run(command, env=first_environment(), stderr=subprocess.PIPE, check=False)
    sys.stderr.buffer.write(result.stderr.replace(os.fsencode(folder), repository.encode()))
    return result.returncode


def main() -> None:
    words, environment = sys.argv[1:], first_environment()
    if os.sched_getaffinity(0) != _affinity.BEFORE_IMPORT:
        os.sched_setaffinity(0, _affinity.BEFORE_IMPORT)
    if words[:1] == ["plan"]:
        for word in words[1:]:
            if (named := HUB_NAME.fullmatch(word)) and not os.path.lexists(word):
                sys.exit(plan_from_hub(words, named))
    if words[:1] in (["compare"], ["profile-idle"]):  # They need some python3, and this one may be the only one.
        folders = environment.get(b"PATH", os.defpath.encode()), os.fsencode(Path(sys.executable).parent)
        environment[b"PATH"] = b":".join(folders)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and keeps no record of what they were.
    os.execve(PROGRAM, ["hostmoe", *words], environment)


if __name__ == "__main__":
    main()
