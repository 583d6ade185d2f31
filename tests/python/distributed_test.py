"""Two Gloo ranks on loopback, under torchrun."""

import os
import subprocess
import sys

from support import run_program, write_program

PREAMBLE = """
    import datetime, os, signal, time, torch, torch.distributed as dist
    from hostmoe.distributed import ShardedLayer
    # support

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    backend, weights = hostmoe.Backend(rank=rank, ranks=2), random_weights(hidden=256, intermediate=256)
    call = random_call(40, hidden=256)
    inputs = [torch.from_numpy(values) for values in call]
"""


def torchrun(folder, text):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, write_program(folder, PREAMBLE + text)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=250, env=environment, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_each_rank_holds_half_and_gets_the_whole_sum(tmp_path):
    program = """
    layer = ShardedLayer(backend, hostmoe.Experts(*weights), precise=True)
    assert 2 * layer.local.weight_bytes == backend.load(hostmoe.Experts(*weights)).weight_bytes
    assert error_of(layer.forward(*inputs), reference(weights, *call)) < 1e-5
    assert layer.forward(inputs[0].bfloat16(), *inputs[1:]).dtype == torch.bfloat16
    assert layer.forward(*(tensor[:0] for tensor in inputs)).shape == (0, 256)

    import hostmoe.transformers
    from tiny_models import TOKENS, tiny_model

    model = tiny_model("qwen3_moe")
    expected = model(TOKENS).logits.detach()
    hostmoe.transformers.offload(model, backend=backend, group=dist.group.WORLD, precise=True)
    assert error_of(model(TOKENS).logits.detach(), expected.numpy()) < 1e-4
    print("agreed")
    """
    assert torchrun(tmp_path, program).count("agreed") == 2


def test_a_silent_rank_and_a_dead_one_are_errors(tmp_path):
    """Without the time-out, rank 0 would wait for 30 minutes."""
    program = f"""
    timeout, gave_up = datetime.timedelta(seconds=2), Path({str(tmp_path / "gave up")!r})
    layers = [ShardedLayer(backend, hostmoe.Experts(*weights), group=dist.new_group(), timeout=timeout) for _ in "ab"]
    dist.barrier()
    if rank == 1:
        while not gave_up.exists():
            time.sleep(0.1)
        os._exit(0)  # torchrun would end the other rank after a failure
    for layer in layers:
        try:
            layer.forward(*inputs)
        except hostmoe.Error as error:
            print(error)
        gave_up.touch()
    """
    silent, dead = (text for text in torchrun(tmp_path, program).split("the ranks could not add up")[1:])
    assert "Timed out" in silent
    assert "Connection" in dead


def test_exit_straight_after_a_sum_does_not_abort(tmp_path):
    """Holds Gloo's threads back, so that they most likely get the GIL only once the interpreter is finalizing."""
    program = """
    import atexit, os, time

    @atexit.register  # first, so that it runs last
    def sum_and_hold_the_gil():
        layer.forward(*inputs)
        end = time.time() + 0.05
        while time.time() < end:
            pass

    import torch, torch.distributed as dist
    from hostmoe.distributed import ShardedLayer
    # support

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layer = ShardedLayer(hostmoe.Backend(threads=1), hostmoe.Experts(*random_weights(hidden=256, intermediate=256)))
    cpu = min(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpu})
    threads = [int(task.name) for task in Path("/proc/self/task").iterdir() if "gloo" in (task / "comm").read_text()]
    assert threads
    for thread in threads:
        os.sched_setaffinity(thread, {cpu})
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(100)

    class SlowToFinalize:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    last = SlowToFinalize()
    inputs = [torch.from_numpy(values) for values in random_call(4, hidden=256)]
    """
    assert run_program(tmp_path, program, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}).stderr == ""
