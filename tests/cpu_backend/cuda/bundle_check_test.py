"""The bundle's script, over stand-ins for the programs that it runs."""

import os
import shutil
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "scripts/bundle-check"

TESTS = r"""
case $* in
  *list*BasicDriverTest*) printf 'Running main()\nBasicDriverTest.\n  Copies\n' ;;
  *list*BasicTest*) printf 'BasicTest.\n  OneCall/%s  # GetParam() = 4-byte object\n' "${2##*/}" ;;
  *list*TierTest*) printf 'TierTest.\n  RunsEveryFormat/portable\n  RunsEveryFormat/absent\n' ;;
  *list*-Basic*) printf 'Later.\n  Crashes\n  DISABLED_Never\n  Works\n' ;;
  *list*) printf 'Cpu.\n  Works\n' ;;
  *OneCall/host_functions*) echo 'got this far' && trap '' TERM && exec sleep 600 ;;
  *Crashes*) kill -ABRT $$ ;;
  *absent*) echo '[  SKIPPED ] 1 test.' ;;
esac
"""

PYTHON = r"""
case $2 in
  --list) printf 'a warning\ncheck_works\ncheck_two\n' ;;
  check_two) echo 'this needs two GPUs' && exit 77 ;;
esac
"""


def run_check(folder, handoff):
    """Returns the status and the report's lines."""
    info = f'{{"cuda_handoff":{handoff},"workers":[{{"cpu":0}},{{"cpu":1}},{{"cpu":2}}]}}'
    programs = dict.fromkeys(("cuda_tests", "gpu_tier_tests", "unit_tests", "runtime_tests", "memory_tests"), TESTS)
    programs |= dict.fromkeys(("lscpu", "nvidia-smi", "hybrid_decode", "time_beside_graphs"), "")
    programs |= {"hostmoe": f"[ $1 = info ] && echo '{info}' || echo figures of $*", "python3": PYTHON}
    (folder / "bin").mkdir()
    for name, text in programs.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    command = [shutil.copy(SCRIPT, folder / "check"), folder / "report", "3"]
    environment = os.environ | {"PYTHON": "python3"}
    status = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=200).returncode
    return status, (folder / "report").read_text().splitlines()


def test_a_hang_and_a_crash_cost_one_test_each(tmp_path):
    status, lines = run_check(tmp_path, '"memory_operations"')
    in_order = [
        "passed   cuda_tests BasicDriverTest.Copies",
        "HUNG     cuda_tests BasicTest.OneCall/host_functions, or was killed",
        "got this far",
        "passed   cuda_tests BasicTest.OneCall/memory_operations",
        "figures of bench --cuda",
        "passed   PyTorch check_works",
        "skipped  PyTorch check_two: this needs two GPUs",
        "figures of bench --threads 2 --seconds 0.5",
        "figures of bench --isa portable --shape 2048,768,32,8 --seconds 0.3",
        "skipped  absent: this CPU lacks it",
        "FAILED   cuda_tests Later.Crashes, with status 134",
        "passed   cuda_tests Later.Works",
        "passed   memory_tests Cpu.Works",
    ]
    places = [lines.index(line) for line in in_order]
    assert places == sorted(places)
    assert not any("Never" in line for line in lines)
    assert lines[-3:-1] == [in_order[1], in_order[10]]
    assert lines[-1].endswith("2 failed, 2 skipped")
    assert status == 1


def test_a_host_without_a_gpu_runs_the_rest(tmp_path):
    status, lines = run_check(tmp_path, "null")
    assert "skipped  all that needs a GPU: hostmoe info says why" in lines
    assert "passed   unit_tests Cpu.Works" in lines
    assert not any("cuda_tests" in line for line in lines)
    assert status == 0
