#!/usr/bin/env python3
"""Runs clang-tidy on each file, except those that passed before with the same inputs."""

import argparse
import functools
import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
START = time.time()

UNKNOWN_TO_CLANG = ("-fno-gnu-unique",)
COMMON_FLAGS = [
    "-fno-caret-diagnostics",
    "-Wno-deprecated-declarations",  # libstdc++ 12 calls its own deprecated functions.
    "-Wno-unknown-warning-option",
    *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=40000"),  # The usual budget would double the time.
]


# Nearly all the time for a file in these folders goes into GoogleTest's and CLI11's headers, so each target's files are
# checked as one. The library's are checked one by one, which also shows that each includes what it needs.
JOINED_FOLDERS = (ROOT / "tests", ROOT / "cli")


@dataclass
class Unit:
    """What one run of clang-tidy checks."""

    files: list[Path]
    flags: list[str]


def units_of(files: list[Path], build: Path) -> Iterator[Unit]:
    left = set(files)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words, file = shlex.split(entry["command"]), Path(entry["file"])
        names = re.findall(r'#include "(.+)"', file.read_text()) if file.parent.name == "Unity" else [file]
        own = [each for each in map(Path.resolve, map(Path, names)) if each in left]
        left -= set(own)
        joined = own and all(any(map(each.is_relative_to, JOINED_FOLDERS)) for each in own)
        for group in [own] if joined else [[each] for each in own]:
            yield Unit(group, [word for word in words[1 : words.index("-o")] if word not in UNKNOWN_TO_CLANG])
    yield from (Unit([file], flags_outside_build(file)) for file in sorted(left))


def flags_outside_build(file: Path) -> list[str]:
    flags = ["-std=c99" if file.suffix == ".c" else "-std=c++20", f"-I{ROOT}", f"-I{ROOT}/include"]
    if file.match("kernels/targets/neon*") and platform.machine() == "x86_64":
        flags += ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod+i8mm"]
    return flags


def portable(text: str) -> str:
    """The cache serves every checkout, so the paths in it are relative to the checkout."""
    return re.sub(rf"(^|^-I|=){re.escape(str(ROOT))}(?=/|$)", r"\1.", text)


@functools.cache
def digest_of(name: str) -> str:
    file = ROOT / name
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else "missing"


def run_tidy(program: str, unit: Unit, scratch: Path) -> tuple[str, list[Path]]:
    """Returns what it said if it failed, and all the files that it read."""
    first, listing, overlay = unit.files[0], scratch / "inputs", scratch / "overlay"
    # Some checks skip included files, so the text is joined, and put in the first file's place by an overlay.
    texts = [file.read_text() for file in unit.files]
    (scratch / "joined").write_text("".join(texts))
    stand_in = {"type": "file", "name": str(first), "external-contents": str(scratch / "joined")}
    overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [stand_in]}))
    command = [program, "--quiet", f"--vfsoverlay={overlay}", str(first), "--", *unit.flags, *COMMON_FLAGS]
    result = subprocess.run([*command, f"-Wp,-MD,{listing}"], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        places = [
            f"{file}:{i + 1}" for file, text in zip(unit.files, texts, strict=True) for i in range(text.count("\n"))
        ]
        said = re.sub(
            rf"{re.escape(str(first))}:(\d+)", lambda at: places[min(int(at[1]), len(places)) - 1], result.stdout
        )
        return f"clang-tidy failed:\n{said}{result.stderr}", []
    included = map(Path, shlex.split(listing.read_text().replace("\\\n", " ").partition(": ")[2]))
    return "", [*unit.files, *included]


def check(program: str, version: str, unit: Unit, cache: Path) -> str | None:
    """Returns what clang-tidy said if it failed, an empty string if it passed, and None if it was not needed."""
    key = [version, digest_of(portable(__file__)), *map(portable, [*map(str, unit.files), *unit.flags])]
    record = cache / hashlib.sha256(repr(key).encode()).hexdigest()
    if record.exists() and all(digest_of(name) == known for name, known in json.loads(record.read_text()).items()):
        return None
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        failure, inputs = run_tidy(program, unit, Path(scratch))
        # A file that has been edited meanwhile may not be the one that passed.
        if not failure and all(file.stat().st_mtime < START for file in inputs):
            inputs += [folder / ".clang-tidy" for folder in unit.files[0].parents if folder.is_relative_to(ROOT)]
            written = Path(scratch) / "record"
            written.write_text(json.dumps({name: digest_of(name) for name in map(portable, map(str, inputs))}))
            written.replace(record)
    return failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True, help="the folder with compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([arguments.program, "--version"], text=True)
    units = units_of([file.resolve() for file in arguments.files], arguments.build)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda unit: check(arguments.program, version, unit, arguments.cache), units))
    failures = [outcome for outcome in outcomes if outcome]
    print(*failures, sep="\n", end="")
    print(f"clang-tidy: {len(failures)} of {len(outcomes)} runs fail; {outcomes.count(None)} had passed unchanged")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
