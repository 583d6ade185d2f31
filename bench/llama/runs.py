"""Runs llama-bench once."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def environment(preload: Path | None) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return others | ({"LD_PRELOAD": str(preload)} if preload else {})


def llama_bench(programs: Path, model: Path, preload: Path | None, flags: list[str]) -> dict[str, float]:
    """Milliseconds for each token of the prompt and of generation, and the peak resident memory in MB."""
    usual = {"-p": "512", "-n": "64", "-r": "2"}
    unset = [word for flag, value in usual.items() if flag not in flags for word in (flag, value)]
    command = [str(programs / "llama-bench"), "-m", str(model), "-o", "json", *unset, *flags]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, env=environment(preload), stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        said = log.read()
    if status != 0 or ("compute the experts" in said) != bool(preload):
        sys.exit(f"{said}{' '.join(command)} {'failed' if status != 0 else 'did not use the plug-in as asked'}")
    prompt, generation = json.loads(output)
    return {
        "prompt": prompt["avg_ns"] / 1e6 / prompt["n_prompt"],
        "generation": generation["avg_ns"] / 1e6 / generation["n_gen"],
        "peak": usage.ru_maxrss * 1024 / 1e6,
    }
