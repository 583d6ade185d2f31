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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

COMMON_FLAGS = [
    "-fno-caret-diagnostics",
    "-Wno-deprecated-declarations",  # libstdc++ 12 calls its own deprecated functions.
    "-Wno-unknown-warning-option",
    *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=40000"),  # The usual budget would double the time.
]


def flags_of_build(build: Path) -> dict[Path, list[str]]:
    """The build joins a target's files into one, but some checks look only at the file that they are given."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words, file = shlex.split(entry["command"]), Path(entry["file"])
        joined = re.findall(r'#include "(.+)"', file.read_text()) if file.parent.name == "Unity" else [file]
        flags |= {Path(each).resolve(): words[1 : words.index("-o")] for each in joined}
    return flags


def flags_outside_build(file: Path) -> list[str]:
    flags = ["-std=c99" if file.suffix == ".c" else "-std=c++20", f"-I{ROOT}", f"-I{ROOT}/include"]
    if file.match("kernels/targets/neon*") and platform.machine() == "x86_64":
        flags += ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod+i8mm"]
    return flags


def portable(text: str) -> str:
    """The cache serves every checkout, so it must not hold the path of one."""
    return text.replace(str(ROOT), ".")


@functools.cache
def digest_of(name: str) -> str:
    file = ROOT / name
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else "missing"


def check(command: list[str], version: str, cache: Path) -> str | None:
    """Returns what clang-tidy said if it failed, an empty string if it passed, and None if it was not needed."""
    record = cache / hashlib.sha256(portable(shlex.join([version, *command])).encode()).hexdigest()
    if record.exists() and all(digest_of(name) == known for name, known in json.loads(record.read_text()).items()):
        return None
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        listing = Path(scratch) / "inputs"
        result = subprocess.run([*command, f"-Wp,-MD,{listing}"], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            return f"{command[2]} failed:\n{result.stdout}{result.stderr}"
        inputs = shlex.split(listing.read_text().replace("\\\n", " ").partition(": ")[2])
        inputs += [str(folder / ".clang-tidy") for folder in Path(command[2]).parents if folder.is_relative_to(ROOT)]
        listing.write_text(json.dumps({name: digest_of(name) for name in map(portable, inputs)}))
        listing.replace(record)
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True, help="the folder with compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([arguments.program, "--version"], text=True)
    known = flags_of_build(arguments.build)
    commands = [
        [arguments.program, "--quiet", str(file), "--", *(known.get(file) or flags_outside_build(file)), *COMMON_FLAGS]
        for file in map(Path.resolve, arguments.files)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda command: check(command, version, arguments.cache), commands))
    failures = [outcome for outcome in outcomes if outcome]
    print(*failures, sep="\n", end="")
    print(f"clang-tidy: {len(failures)} of {len(outcomes)} files fail; {outcomes.count(None)} had passed unchanged")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
