"""The real kt-kernel and hostmoe through the same calls. scripts/test-kt runs it."""

from pathlib import Path

import pytest
import torch
from published import METHODS, write_checkpoint
from support import EXPERTS, TOP_K, error_of, random_call, random_weights, run_program

from hostmoe.sglang import KTMoEWrapper

# kt-kernel 0.7.2 has other kernels for a CPU that lacks one of these.
HAS_AVX512_KERNELS = {"avx512_bf16", "avx512vbmi"} <= set(Path("/proc/cpuinfo").read_text().split())
IGNORES_THE_MAP = {"GPTQ_INT4", "LLAMAFILE", "MXFP8"} | (set() if HAS_AVX512_KERNELS else {"FP8"})

# A process for each, since it keeps its first checkpoint open. It wants pinned memory, which needs a GPU.
THEIRS = """
    import functools, os, torch
    os.environ |= {"KT_FORCE_SYNC_SUBMIT": "1", "KT_MXFP4_BACKEND": "avx2"}  # NVFP4 needs the latter
    sys.path.append(os.environ["KT_KERNEL"])

    def unpinned(function, *arguments, pin_memory=False, **keywords):
        return function(*arguments, **keywords)

    from kt_kernel import KTMoEWrapper
    for name in ("empty", "full", "zeros"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))
    keywords, logical, call = torch.load(sys.argv[1])
    wrapper = KTMoEWrapper(**keywords)
    if keywords["method"] == "RAWINT4":  # its AVX2 kernel goes on reading the tensors that the wrapper lets go
        wrapper.loader.load_experts = functools.cache(wrapper.loader.load_experts)
    wrapper.load_weights(logical)
    torch.save(wrapper.forward(*call, 0), sys.argv[1])
    os._exit(0)
"""


@pytest.mark.parametrize("method", METHODS)
def test_both_give_the_same(tmp_path, method):
    if method == "FP8_PERCHANNEL" and not HAS_AVX512_KERNELS:
        pytest.skip("kt-kernel needs AVX-512 with BF16 and VBMI for it")
    write_checkpoint(tmp_path, method, {1: random_weights(hidden=256, intermediate=256)})
    keywords = {
        "layer_idx": 1,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "gpu_experts_mask": torch.arange(EXPERTS) == 1,
        "cpuinfer_threads": 1,
        "threadpool_count": 1,
        "weight_path": str(tmp_path),
        "chunked_prefill_size": 64,
        "method": method,
    }
    logical = torch.arange(EXPERTS) if method in IGNORES_THE_MAP else torch.tensor([2, 0, 5, 1, 4, 3])
    states, ids, weights = map(torch.from_numpy, random_call(12, hidden=256))
    call = states.bfloat16(), ids, weights
    torch.save((keywords, logical, call), tmp_path / "call")
    run_program(tmp_path, THEIRS, tmp_path / "call")

    wrapper = KTMoEWrapper(**keywords)
    wrapper.load_weights(logical)
    error = error_of(torch.load(tmp_path / "call").float(), wrapper.forward(*call, None).float().numpy())
    print(f"{method}: they differ by {error:.2%}")
    assert error < 0.03  # each rounds the activations, by up to 1.5% of the output
