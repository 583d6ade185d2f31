"""The interpreter exits cleanly, whatever its daemon threads are doing inside hostmoe."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_program, write_program

BUSY_PROGRAM = """
    import threading, time
    # support

    def in_daemons(function):
        def repeat():
            while True:
                function()

        for _ in range(3):
            threading.Thread(target=repeat, daemon=True).start()
        time.sleep(0.05)

    layer, call = small_layer(), random_call(50)
    exec(sys.argv[1])
    sys.exit(7)
"""
ENDINGS = [
    "in_daemons(lambda: layer.submit(*call).wait())",
    "in_daemons(lambda: layer.submit(*call))",
    "in_daemons(lambda: layer.forward(*call))",
    "in_daemons(small_layer)",
    "futures = [layer.submit(*call) for _ in range(20)]",
    "cycle = [layer.submit(*call)]; cycle.append(cycle)",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_with_calls_going_on(tmp_path, ending):
    """These are races, so the programs run side by side to load the machine. HOSTMOE_SOAK_EXITS asks for more."""
    command = [sys.executable, write_program(tmp_path, BUSY_PROGRAM), ending]

    def run(_):
        result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
        return result.returncode, result.stderr

    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        outcomes = list(pool.map(run, range(int(os.environ.get("HOSTMOE_SOAK_EXITS", "4")))))
    assert [outcome for outcome in outcomes if outcome != (7, "")] == []


# A daemon thread reaches `linger` beneath one of our frames, and from then on keeps asking for the GIL. An object that
# is destroyed during finalization holds the process up long enough for the interpreter to end that thread.
LINGERING_PROGRAM = """
    import functools, threading, time, weakref
    # support
    arrived = threading.Event()

    def linger(*arguments, **options):
        arrived.set()
        while True:
            time.sleep(0.001)

    class Lingers:
        __dlpack__ = __fspath__ = __index__ = __float__ = linger

    class MakesOutput(np.ndarray):
        new_empty = linger

    class Dying(np.ndarray):
        __del__ = linger

    def dying(array):
        return array.view(Dying)

    class HoldsUpTheExit:
        __del__ = staticmethod(functools.partial(time.sleep, 0.1))

    backend, weights, (states, ids, shares) = hostmoe.Backend(), random_weights(), random_call()
    layer = backend.load(hostmoe.Experts(*weights))
    made = [eval(sys.argv[1])]
    threading.Thread(target=eval, args=(sys.argv[2], globals()), daemon=True).start()
    assert arrived.wait(60)
    sys.modules["holds_up_the_exit"] = HoldsUpTheExit()
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "call",
    [
        "layer.forward(states, Lingers(), shares)",
        "layer.submit(states, ids, Lingers())",
        "layer.enqueue(0, states, Lingers(), shares)",
        "layer.forward(states.view(MakesOutput), ids, shares)",
        "hostmoe.Experts(*weights[:2], Lingers())",
        "hostmoe.Checkpoint(Lingers())",
        "hostmoe.Backend(cpus=[Lingers()])",
        "hostmoe.Activation(limit=Lingers())",
        "backend.load(hostmoe.Experts(*weights), progress=linger)",
    ],
)
def test_with_a_thread_in_python_code_that_we_called(tmp_path, call):
    assert run_program(tmp_path, LINGERING_PROGRAM, "None", call, status=7).stderr == ""


@pytest.mark.parametrize(
    "holder",
    [
        "layer.submit(states, dying(ids), shares)",
        "hostmoe.Projection(dying(weights[0]))",
        "hostmoe.Experts(*weights[:2], dying(weights[2]))",
        "backend.load(hostmoe.Experts(*weights[:2], dying(weights[2])), layout='in_place')",
    ],
)
def test_with_a_thread_in_a_deleter_that_has_never_called_us(tmp_path, holder):
    assert run_program(tmp_path, LINGERING_PROGRAM, holder, "made.clear()", status=7).stderr == ""
