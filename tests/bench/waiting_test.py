"""The benchmarks of waiting and the idle profile, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cli_test import hostmoe

SCRIPTS = Path(__file__).parents[2] / "scripts"
SMALL = ["--shape", "256,256,8,2"]


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def profile_idle(*arguments, status=0, env=None):
    command = [os.environ["HOSTMOE"], "profile-idle", "--seconds", "1", "--json", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, env=env)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout) if status == 0 else result.stderr


def test_waits_compares_every_policy_and_can_be_plotted(tmp_path):
    result = hostmoe("bench", "--waits", *SMALL, "--threads", 2, "--seconds", 0.05, "--json")
    rows = {row["policy"]: row for row in json_lines(result)}
    assert list(rows) == ["spin_then_poll", "condition_variable", "spin_then_block", "openmp", "hostmoe"]
    for row in rows.values():
        assert [after["gap_ms"] for after in row["dispatch"]] == [0, 0.2, 5, 80]
        assert all(0 < after["p50_us"] <= min(after["p99_us"], after["round_trip_us"]) for after in row["dispatch"])
    plot = tmp_path / "waits.svg"
    subprocess.run([sys.executable, SCRIPTS / "plot_waits.py", plot], input=result.stdout, text=True, check=True)
    assert "OpenMP" in plot.read_text()


def test_queue_has_a_row_for_each_pool_and_counts_futex_calls():
    rows = json_lines(
        hostmoe("bench", "--queue", "--shards", "1,0", "--submitters", "1,3", "--seconds", 0.05, "--json")
    )
    assert [(row["submitters"], row["shards"]) for row in rows] == [(n, s) for n in (1, 3) for s in (None, 1, 0)]
    assert all(row["tasks_per_s"] > 0 and row["futex_calls_per_task"] > 0 for row in rows)


def test_an_idle_backend_is_silent():
    threads = profile_idle("--", *SMALL, "--threads", 2)["threads"]
    assert [thread["name"] for thread in threads] == ["hostmoe", "hostmoe-0", "hostmoe-1"]
    assert [(thread["cpu_ms"], thread["wake_ups"], thread["system_calls"]) for thread in threads] == [(0, 0, {})] * 3


@pytest.mark.parametrize("perf_works", [True, False])
def test_the_profile_finds_a_thread_that_polls(perf_works, tmp_path):
    if not perf_works:
        (tmp_path / "perf").symlink_to("/bin/false")
    poller = """
import ctypes, threading, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # lets strace attach under Yama
def poll():
    while True:
        time.sleep(0.001)
        sum(range(10000))
threading.Thread(target=poll).start()
print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", poller], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            report = profile_idle(process.pid, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        finally:
            process.kill()
    (polling,) = [thread for thread in report["threads"] if thread["id"] != process.pid]
    assert min(polling["cpu_ms"], polling["wake_ups"], sum(polling["system_calls"].values())) > 0
    assert perf_works or report["cpu_source"] == "/proc"


def test_the_profile_names_what_it_cannot_watch():
    assert "no process 4194305" in profile_idle(4194305, status=1)
    assert "did not become idle" in profile_idle("--", "--shape", "1,2,3", status=1)


def test_the_profile_does_without_perf_and_strace(tmp_path):
    (tmp_path / "python3").symlink_to(sys.executable)
    report = profile_idle("--", *SMALL, env=os.environ | {"PATH": str(tmp_path)})
    assert report["cpu_source"] == "/proc"
    assert {(thread["wake_ups"], thread["system_calls"]) for thread in report["threads"]} == {(0, None)}
