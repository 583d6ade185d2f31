"""Runs vLLM's engine in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

# They differ in length, so that one batch mixes them.
TINY_PROMPTS = [[3, 4, 5], [9, 8, 7, 6, 5, 4, 3], list(range(10, 50))]
TIME_LIMIT = 1500  # It is for hangs.


def environment(**settings):
    return {name: value for name, value in os.environ.items() if name != "HOSTMOE_VLLM"} | settings


def tiny_job(folder, tokens, prompts=TINY_PROMPTS):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return {"model": str(folder), "prompts": prompts, "tokens": tokens, "options": {"skip_tokenizer_init": True}}


def run_jobs(file, jobs, **settings):
    """`jobs` has the arguments of generate.py's function by name, and the results come by the same names."""
    file.write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("generate.py"), file]
    subprocess.run(command, env=environment(**settings), timeout=TIME_LIMIT, check=True)
    return json.loads(file.read_text())
