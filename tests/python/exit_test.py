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
    import functools, gc, threading, time, weakref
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
    gc.collect()  # Otherwise the collector may be due while the thread starts, and linger before the call has begun.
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


def test_with_a_thread_in_the_garbage_collector_that_we_started(tmp_path):
    """Up to Python 3.11, making a list can start it. Later ones start it just after the call."""
    garbage = "(lambda cycle: cycle.append(cycle))([dying(ids)])"
    call = "[layer.expert_hits() for _ in iter(arrived.is_set, True)]"
    assert run_program(tmp_path, LINGERING_PROGRAM, garbage, call, status=7).stderr == ""


def test_with_a_load_that_reports_progress_after_the_interpreter_is_gone(tmp_path):
    program = """
        import ctypes, threading
        # support
        libc, steps = ctypes.CDLL(None), []
        libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(500_000), None)
        experts = hostmoe.Experts(*random_weights(experts=1, hidden=2048, intermediate=2048))
        options = {"expert_map": [0] * 50, "quantize_bits": 4, "progress": lambda done, total: steps.append(done)}
        threading.Thread(target=hostmoe.Backend(threads=1).load, args=[experts], kwargs=options, daemon=True).start()
        while not steps:
            pass
        sys.exit(7)
    """
    assert run_program(tmp_path, program, status=7).stderr == ""


@pytest.mark.skipif(sys.version_info >= (3, 13, 8), reason="Python itself makes such a thread sleep")
def test_a_native_thread_that_has_left_hostmoe_can_still_be_joined(tmp_path):
    (tmp_path / "joiner.c").write_text("""
        #include <pthread.h>
        #include <stdlib.h>
        static pthread_t thread;
        static void join(void) { pthread_join(thread, NULL); }
        void start(void* (*function)(void*)) { pthread_create(&thread, NULL, function, NULL); atexit(join); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "joiner.c", "-o", "joiner.so"], cwd=tmp_path, check=True)
    program = """
        import ctypes, threading, time
        # support
        called = threading.Event()

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        def call_and_linger(_):
            hostmoe.Activation()
            called.set()
            while True:
                time.sleep(0.001)

        ctypes.CDLL(sys.argv[1]).start(call_and_linger)
        called.wait()
        sys.exit(7)
    """
    run_program(tmp_path, program, tmp_path / "joiner.so", status=7)
