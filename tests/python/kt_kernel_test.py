"""The real kt-kernel and hostmoe through the same calls. scripts/test-kt runs it."""

import inspect
import textwrap
from pathlib import Path

import pytest
import torch
from published import METHODS, write_checkpoint
from support import EXPERTS, TOP_K, error_of, random_call, random_weights, run_program

from hostmoe.sglang import KTMoEWrapper
from hostmoe.sglang._gpu_prefill import ENCODINGS

# kt-kernel 0.7.2 has other kernels for a CPU that lacks one of these.
HAS_AVX512_KERNELS = {"avx512_bf16", "avx512vbmi"} <= set(Path("/proc/cpuinfo").read_text().split())
IGNORES_THE_MAP = {"GPTQ_INT4", "LLAMAFILE", "MXFP8"} | (set() if HAS_AVX512_KERNELS else {"FP8"})

# A process for each, since it keeps its first checkpoint open. It wants pinned memory, which needs a GPU.
THEIRS = """
    import functools, os, torch
    keywords, logical, inputs = torch.load(sys.argv[1])
    os.environ["KT_FORCE_SYNC_SUBMIT"] = "1"
    if keywords["method"] == "NVFP4":
        os.environ["KT_MXFP4_BACKEND"] = "avx2"
    sys.path.append(os.environ["KT_KERNEL"])

    def unpinned(function, *arguments, pin_memory=False, **keywords):
        return function(*arguments, **keywords)

    from kt_kernel import KTMoEWrapper
    for name in ("empty", "full", "zeros"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))
    wrapper = KTMoEWrapper(**keywords)
    if keywords["method"] == "RAWINT4":  # its AVX2 kernel goes on reading the tensors that the wrapper lets go
        wrapper.loader.load_experts = functools.cache(wrapper.loader.load_experts)
    wrapper.load_weights(logical)
{}
    torch.save({}(wrapper, inputs), sys.argv[1])
    os._exit(0)
"""
HIDDEN, INTERMEDIATE = 256, 512


def forward(wrapper, call, stream=0):
    return wrapper.forward(*call, stream)


def write_experts(wrapper, gpu_counts):
    """For each count of GPUs, the fork's four buffers for every expert, with room to spare behind each."""
    written = [
        torch.full((len(wrapper.gpu_experts_mask), 4, gpus, 1 << 20), 0xA5, dtype=torch.uint8) for gpus in gpu_counts
    ]
    for experts in written:
        for expert, buffers in enumerate(experts):
            addresses = [[each.data_ptr() for each in buffer] for buffer in buffers]
            wrapper.submit_write_weight_scale_to_buffer(len(addresses[0]), expert, *addresses)
        wrapper.sync_write_weight_scale_to_buffer()
    return written


def theirs_and_our_wrapper(folder, method, function, inputs):
    """What the function gives for kt-kernel's wrapper, and ours with the same weights."""
    if method == "FP8_PERCHANNEL" and not HAS_AVX512_KERNELS:
        pytest.skip("kt-kernel needs AVX-512 with BF16 and VBMI for it")
    write_checkpoint(folder, method, {1: random_weights(hidden=HIDDEN, intermediate=INTERMEDIATE)})
    keywords = {
        "layer_idx": 1,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "gpu_experts_mask": torch.arange(EXPERTS) == 1,
        "cpuinfer_threads": 1,
        "threadpool_count": 1,
        "weight_path": str(folder),
        "chunked_prefill_size": 64,
        "method": method,
    }
    logical = torch.arange(EXPERTS) if method in IGNORES_THE_MAP else torch.tensor([2, 0, 5, 1, 4, 3])
    torch.save((keywords, logical, inputs), folder / "call")
    program = THEIRS.format(textwrap.indent(inspect.getsource(function), "    "), function.__name__)
    run_program(folder, program, folder / "call")
    wrapper = KTMoEWrapper(**keywords)
    wrapper.load_weights(logical)
    return torch.load(folder / "call"), wrapper


@pytest.mark.parametrize("method", METHODS)
def test_both_give_the_same(tmp_path, method):
    states, ids, weights = map(torch.from_numpy, random_call(12, hidden=HIDDEN))
    call = states.bfloat16(), ids, weights
    theirs, wrapper = theirs_and_our_wrapper(tmp_path, method, forward, call)
    error = error_of(theirs.float(), forward(wrapper, call, None).float().numpy())
    print(f"{method}: they differ by {error:.2%}")
    assert error < 0.03  # each rounds the activations, by up to 1.5% of the output


@pytest.mark.parametrize("method", ENCODINGS)
def test_both_write_the_same_bytes_for_prefill_on_the_gpu(tmp_path, method):
    gpu_counts = [1, 2, 4]
    theirs, wrapper = theirs_and_our_wrapper(tmp_path, method, write_experts, gpu_counts)
    for gpus, expected, actual in zip(gpu_counts, theirs, write_experts(wrapper, gpu_counts), strict=True):
        assert len(expected[0, 0, -1].unique()) > 100
        assert (actual != expected).flatten(2).any(2).nonzero().tolist() == [], f"[expert, buffer] with {gpus} GPUs"
