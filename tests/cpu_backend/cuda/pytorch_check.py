"""PyTorch's own CUDA tensors, streams, allocators and graphs. This needs a GPU, so only the bundle runs it.

    pytorch_check.py --list | CHECK

The bundle's host may have no pytest. The status is 77 if the check cannot run there, and the last line says why.
"""

import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 256, 64, 8, 2


def skip(reason):
    print(reason)
    sys.exit(77)


if "async_allocator" in sys.argv[-1]:  # PyTorch reads this when it is imported.
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
for needed in ("torch", "numpy", "hostmoe"):
    if importlib.util.find_spec(needed) is None:
        skip(f"{sys.executable} has no {needed}: name another in PYTHON")
package = Path(importlib.util.find_spec("hostmoe").origin).parent
if not (package / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
    skip(f"the bundle has no binding for Python {sysconfig.get_python_version()}: see scripts/bundle")

import torch  # noqa: E402

import hostmoe  # noqa: E402


def new_layer(**options):
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    weights = [torch.randn(EXPERTS, *shape).numpy() / 8 for shape in shapes]
    return hostmoe.Backend(threads=1, **options).load(hostmoe.Experts(*weights), kernels="builtin")


def new_call(tokens=5, dtype=torch.float32):
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    return [torch.randn(tokens, HIDDEN).to(dtype), ids, weights]


def run(layer, stream, arrays, **options):
    layer.enqueue(stream, *arrays, **options)
    return layer.join(stream)


def expect(layer, output, call):
    torch.testing.assert_close(output.cpu(), layer.forward(*call), rtol=0, atol=0)


def delay_current_stream():
    """For a fraction of a second, so that whatever is not ordered behind the stream's work comes too early."""
    torch.cuda._sleep(300_000_000)


def upload_late(call, device):
    arrays = [torch.zeros_like(array, device=device) for array in call]
    uploaded = [array.to(device) for array in call]
    delay_current_stream()
    return [array.copy_(values) for array, values in zip(arrays, uploaded, strict=True)]


def check_each_type_on_a_stream():
    layer, stream = new_layer(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            call = new_call(dtype=dtype)
            expect(layer, run(layer, stream, [array.cuda() for array in call]), call)


def check_the_default_stream():
    layer = new_layer()
    for call in (new_call(), new_call()):  # The first call waits for the device.
        expect(layer, run(layer, torch.cuda.default_stream(), upload_late(call, "cuda")), call)


def check_the_default_stream_of_another_gpu():
    if torch.cuda.device_count() < 2:
        skip("this needs two GPUs")
    layer = new_layer()
    torch.zeros(1, device="cuda:0").to("cuda:1")  # This turns on peer access, if there is any.
    for call in (new_call(), new_call()):
        with torch.cuda.device(1):
            arrays = upload_late(call, "cuda:1")
        torch.cuda.set_device(0)
        expect(layer, run(layer, torch.cuda.default_stream(1), arrays), call)


def check_states_that_require_gradients():
    layer, call = new_layer(), new_call()
    arrays = [call[0].cuda().requires_grad_(), call[1].cuda(), call[2].cuda()]
    expect(layer, run(layer, torch.cuda.current_stream(), arrays), call)


def expect_temporaries_to_last(move):
    """The stream is not current, so PyTorch reuses the arrays' memory as soon as they are dropped."""
    layer, stream = new_layer(), torch.cuda.Stream()
    for call in (new_call(), new_call(), new_call()):
        arrays, output = [move(array) for array in call], torch.empty_like(call[0], device="cuda")
        zeros = [torch.zeros_like(array) for array in call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            delay_current_stream()
        run(layer, stream, arrays, output=output)
        del arrays
        successors = [move(array) for array in zeros]
        stream.synchronize()
        expect(layer, output, call)
        del successors


def check_temporary_pinned_tensors():
    expect_temporaries_to_last(torch.Tensor.pin_memory)


def check_temporary_device_tensors():
    expect_temporaries_to_last(torch.Tensor.cuda)


def check_the_output_of_a_stream_that_is_not_current():
    """Work on the current stream still writes to memory that PyTorch would hand out on that stream."""
    layer, stream = new_layer(), torch.cuda.Stream()
    for call in (new_call(), new_call(), new_call()):
        arrays = [array.cuda() for array in call]
        torch.cuda.synchronize()
        predecessor = torch.empty_like(arrays[0])
        delay_current_stream()
        predecessor.fill_(7)
        del predecessor
        output = run(layer, stream, arrays)
        torch.cuda.synchronize()
        expect(layer, output, call)


def check_the_output_of_the_default_stream_when_it_is_not_current():
    layer = new_layer()
    for call in (new_call(), new_call()):
        arrays = upload_late(call, "cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            output = run(layer, torch.cuda.default_stream(), arrays)
        expect(layer, output, call)


def expect_graphs_to_replay(handoff):
    layer = new_layer(handoff=handoff, graphs_share_staging=True)
    graphs = []
    for tokens in (16, 1):
        arrays = [array.cuda() for array in new_call(tokens)]
        run(layer, torch.cuda.current_stream(), [array.clone() for array in arrays]).clone()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # The copies and the output are allocated inside the capture.
            output = run(layer, torch.cuda.current_stream(), [array.clone() for array in arrays]).clone()
        graphs.append((graph, arrays, output))
    for graph, arrays, output in graphs * 20:
        call = new_call(len(output))
        for array, values in zip(arrays, call, strict=True):
            array.copy_(values)
        graph.replay()
        expect(layer, output, call)


def check_graphs_with_host_functions():
    expect_graphs_to_replay("host_functions")


def check_graphs():
    expect_graphs_to_replay("automatic")


def check_graphs_with_the_async_allocator():
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    expect_graphs_to_replay("automatic")


def tiny_model(family="qwen3_moe"):
    """Its weights are large enough for the experts to decide the tokens."""
    if importlib.util.find_spec("transformers") is None:
        skip(f"{sys.executable} has no transformers")
    transformers = importlib.import_module("transformers")
    importlib.import_module("hostmoe.transformers")
    sizes = {"vocab_size": 256, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": TOP_K, "eos_token_id": None}
    sizes |= {
        "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE},
        "gpt_oss": {"num_local_experts": EXPERTS},
        "deepseek_v3": {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "first_k_dense_replace": 1}
        | {"n_group": 1, "topk_group": 1},
    }[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for name, weights in model.named_parameters():
        if ".mlp." in name:
            weights.data.normal_(0, 0.1)
    return model.eval().cuda()


def generate(model, length=9, **options):
    prompt = torch.arange(3, 3 + 2 * length, device="cuda").reshape(2, length)
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, **options)


def expect_the_same_text(ours, stock):
    torch.testing.assert_close(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=0, atol=1e-3)


def check_whole_models_from_their_files():
    for family in ("qwen3_moe", "gpt_oss", "deepseek_v3"):
        model = tiny_model(family)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            expect_the_same_text(generate(hostmoe.transformers.from_pretrained(folder).to("cuda")), generate(model))


def check_a_whole_model_through_the_hook():
    for family in ("qwen3_moe", "gpt_oss"):
        model = tiny_model(family)
        stock = generate(model)
        model.set_experts_implementation("hostmoe")
        expect_the_same_text(generate(model), stock)
        assert model.model.layers[0].mlp.experts.down_proj.is_cpu


def check_a_whole_model_that_accelerate_has_placed():
    model = tiny_model()
    places = {"model.layers.0": 0, "model.layers.1": "cpu", "model.layers.2": "cpu", "lm_head": 0}
    places |= {f"model.{name}": 0 for name in ("embed_tokens", "norm", "rotary_emb")}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for device_map in ("auto", places):
            placed = type(model).from_pretrained(folder, experts_implementation="hostmoe", device_map=device_map)
            expect_the_same_text(generate(placed), generate(model))


def check_the_hook_compiles_before_its_first_call():
    model, tokens = tiny_model(), torch.arange(3, 9, device="cuda")[None]
    with torch.no_grad():
        stock = model(tokens).logits
        model.set_experts_implementation("hostmoe")
        ours = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens).logits
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-3)


def check_a_whole_model_in_cuda_graphs():
    """With a static cache, transformers compiles the decoding step and replays it as a graph."""
    model = tiny_model()
    stock = generate(model)
    hostmoe.transformers.offload(model)
    for _ in range(2):
        expect_the_same_text(generate(model, cache_implementation="static"), stock)


def with_gpu_tier(model, cpu_seconds, cache="1700KB", **offload_options):
    """A tiny model would gain nothing from the GPU, so the CPU is said to be slow, and the cache is kept small."""
    start, tier = (importlib.import_module(f"hostmoe._gpu.{name}") for name in ("start", "tier"))
    try_layer = start.try_layer
    start.try_layer = lambda *given: (try_layer(*given)[0], [*cpu_seconds, 0, 1, 0, 0, 0])
    start.WAVE_BYTES = 400_000
    os.environ["HOSTMOE_GPU_CACHE"] = cache
    hostmoe.transformers.offload(model, **offload_options)
    model(torch.ones(1, 1, dtype=torch.long, device="cuda"))
    start.try_layer = try_layer
    (running,) = model.model.layers[-1].mlp.experts._hostmoe.tiers.by_device.values()
    assert isinstance(running, tier.Tier)
    return running


@torch.no_grad()
def check_whole_models_with_the_gpu_tier():
    for family in ("qwen3_moe", "gpt_oss", "deepseek_v3"):
        for cpu_seconds in ((100, 100), (1, 0)):  # The first streams all experts, and the second splits them.
            model = tiny_model(family)
            stock = generate(model, length=40)
            tier = with_gpu_tier(model, cpu_seconds)
            expect_the_same_text(generate(model, length=40), stock)
            counters = tier.counters()
            assert min(counters.streamed_experts, counters.cache_hits) > 0 == counters.failed_uploads, counters


@torch.no_grad()
def check_the_gpu_tier_in_cuda_graphs():
    model = tiny_model()
    stock = generate(model, length=40)
    tier = with_gpu_tier(model, (1, 0))
    for _ in range(2):
        expect_the_same_text(generate(model, length=40, cache_implementation="static"), stock)
    assert tier.is_in_graphs


@torch.no_grad()
def check_the_gpu_tier_decodes_quantized_experts():
    ours, on_cpu, tokens = tiny_model(), tiny_model(), torch.arange(3, 83, device="cuda")[None]
    tier = with_gpu_tier(ours, (100, 100), "400KB", quantize_bits=8, precise=True)
    os.environ.update(HOSTMOE_GPU_PROMPTS="0", HOSTMOE_GPU_CACHE="0")
    hostmoe.transformers.offload(on_cpu, quantize_bits=8, precise=True)
    torch.testing.assert_close(ours(tokens).logits, on_cpu(tokens).logits, rtol=0, atol=1e-3)
    assert tier.counters().streamed_experts > 0


if __name__ == "__main__":
    checks = {name: check for name, check in globals().items() if name.startswith("check_")}
    if len(sys.argv) != 2 or sys.argv[1] not in ("--list", *checks):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        skip(f"PyTorch {torch.__version__} finds no GPU")
    if sys.argv[1] == "--list":
        print(*checks, sep="\n")
    else:
        checks[sys.argv[1]]()
