"""Whole programs: how they end, fork and are interrupted."""

import os
import subprocess
import sys

import pytest
from support import run_program

import hostmoe


def test_the_command_comes_with_the_package():
    command = [sys.executable, "-m", "hostmoe"]
    assert subprocess.check_output([*command, "--version"], text=True).strip() == hostmoe.__version__
    assert subprocess.run([*command, "nonsense"], capture_output=True, check=False).returncode == 2


def test_the_command_passes_on_nothing_of_pythons():
    def report(*prefix):
        program = ["sh", "-c", 'echo "$LC_CTYPE"; grep -E "SigIgn|Cpus_allowed_list" /proc/self/status']
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
        return subprocess.check_output([*prefix, *program], env=variables | {"OMP_PROC_BIND": "true"})

    assert report(sys.executable, "-m", "hostmoe", "exec") == report()


def test_it_needs_no_pytorch_and_leaves_no_thread_of_pythons(tmp_path):
    program = """
        import threading
        sys.modules["torch"] = None
        # support
        output = small_layer(share_cores=True).forward(*random_call())
        assert error_of(output, reference(random_weights(), *random_call())) < 1e-5
        assert threading.active_count() == 1
    """
    assert run_program(tmp_path, program).stderr == ""


def test_a_call_finishes_while_the_gil_is_held(tmp_path):
    program = """
        # support
        layer, call = small_layer(), random_call(5000)
        sys.setswitchinterval(1000)
        future = layer.submit(*call)
        while not future.ready():
            pass
    """
    run_program(tmp_path, program)


def test_ctrl_c_ends_a_load(tmp_path):
    """The callback runs no Python code, which would look for signals itself."""
    program = """
        import os, signal, threading
        # support
        backend, steps = hostmoe.Backend(threads=1), {}
        experts = hostmoe.Experts(*random_weights(experts=1, hidden=1024, intermediate=1024))

        def interrupt():
            while not steps:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            backend.load(experts, expert_map=[0] * 200, quantize_bits=4, progress=steps.__setitem__)
        except KeyboardInterrupt:
            assert 0 < max(steps) < 200
            print(backend.load(experts).expert_count)
    """
    assert run_program(tmp_path, program).stdout == "1\n"


def test_a_slow_load_shows_a_bar_on_a_terminal(tmp_path):
    program = """
        import io, time
        from hostmoe._backend import progress_bar

        class Terminal(io.StringIO):
            def isatty(self):
                return True

        for sys.stderr in (Terminal(), io.StringIO()):
            with progress_bar("Packing", "expert") as report:
                time.sleep(1.2)
                report(3, 8)
            print("3/8" in sys.stderr.getvalue())
    """
    assert run_program(tmp_path, program).stdout == "True\nFalse\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_make_their_own_backends(tmp_path, method):
    program = """
        import multiprocessing
        # support

        def in_child(seed):
            if sys.argv[1] == "fork":
                for inherited in (lambda: layer.forward(*call), future.wait):
                    try:
                        inherited()
                        return None
                    except hostmoe.Error as error:
                        assert "fork" in str(error)
            return small_layer().forward(*random_call(seed=seed))

        def fail(seed):
            hostmoe.Checkpoint("/no/such/model")

        if __name__ == "__main__":
            layer, call = small_layer(), random_call(5000)
            future = layer.submit(*call)
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                for seed, output in enumerate(pool.map(in_child, range(3))):
                    assert np.array_equal(output, layer.forward(*random_call(seed=seed)))
                try:
                    pool.map(fail, [0])
                except hostmoe.Error:
                    print(future.wait().shape)
    """
    assert run_program(tmp_path, program, method).stdout == "(5000, 64)\n"


def test_warnings_go_to_logging(tmp_path):
    program = """
        import ctypes
        # support
        PR_SET_THP_DISABLE = 41
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
        backend = hostmoe.Backend()
        print(*backend.info().warnings, sep="\\n")
    """
    result = run_program(tmp_path, program)
    assert "huge pages" in result.stderr
    assert result.stderr == result.stdout
