"""SGLang's own parser and resolution of arguments, with the plug-in's hook around them."""

import os
import pickle

import pytest
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context, spawn_world_rank
from sglang.srt.utils import numa_utils

DEFERRAL = ["--kt-max-deferred-experts-per-token", "1"]


def announcement(capsys):
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "hostmoe runs" in line)
    return line.partition("has set: ")[2]


def test_a_model_is_all_that_it_needs(resolved, models, capsys):
    model = models["deepseek_v3"]
    settings = resolving_view(pickle.loads(pickle.dumps(resolved(model))))  # as a scheduler gets them
    assert (settings.kt_weight_path, settings.kt_method, settings.kt_num_gpu_experts) == (str(model), None, 0)
    assert settings.disable_shared_experts_fusion
    assert announcement(capsys) == (
        "--kt-method from the checkpoint, --kt-num-gpu-experts 0, --disable-shared-experts-fusion, "
        "--disable-prefill-cuda-graph, --cuda-graph-max-bs-decode 16, --cuda-graph-bs-decode 1 to 16, "
        "--watchdog-timeout 3600, SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=0, SGLANG_HEALTH_CHECK_TIMEOUT=3600, "
        f"SGLANG_AUTO_NUMA_BIND=0, --kt-weight-path {model}"
    )


def test_what_the_user_gives_stays(resolved, models, capsys):
    os.environ.update(SGLANG_AUTO_NUMA_BIND="1", SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION="1")
    os.environ["SGLANG_HEALTH_CHECK_TIMEOUT"] = "20"
    given = "--kt-weight-path other.gguf --kt-method LLAMAFILE --kt-num-gpu-experts 2 --disable-shared-experts-fusion"
    given += " --watchdog-timeout 300 --cuda-graph-backend-prefill breakable --cuda-graph-max-bs-decode 256"
    settings = resolving_view(resolved(models["deepseek_v3"], *given.split()))
    assert (settings.kt_weight_path, settings.kt_method, settings.kt_num_gpu_experts) == ("other.gguf", "LLAMAFILE", 2)
    assert os.environ["SGLANG_AUTO_NUMA_BIND"] == "1"
    assert announcement(capsys) == "nothing"


def test_the_scheduler_is_not_bound_to_its_gpus_node(resolved, models, monkeypatch):
    monkeypatch.setattr(numa_utils, "_is_numa_available", lambda: True)
    monkeypatch.setattr(numa_utils, "_query_numa_node_for_gpu", lambda gpu: [1])
    server_args = resolved(models["qwen3_moe"])
    assert numa_utils.get_numa_node_if_available(server_args, 0) is None
    del os.environ["SGLANG_AUTO_NUMA_BIND"]
    assert numa_utils.get_numa_node_if_available(server_args, 0) == 1


@pytest.fixture
def graphs_allowed(monkeypatch):
    """SGLang turns all graphs off for the CPU's attention, which would hide what was asked for."""
    from sglang.srt.arg_groups import resolution_hooks

    for step in ("handle_attention_backend_compatibility",):
        monkeypatch.setitem(resolution_hooks._HOOKS, step, [lambda server_args, previous: None])


@pytest.mark.usefixtures("graphs_allowed")
@pytest.mark.parametrize(("arguments", "largest"), [("", 16), ("--cuda-graph-max-bs-decode 5", 5)])
def test_no_graph_is_for_prompts_and_each_small_batch_has_its_own(resolved, models, arguments, largest):
    settings = resolving_view(resolved(models["qwen3_moe"], *arguments.split()))
    assert settings.cuda_graph_config.prefill.backend == "disabled"
    assert settings.cuda_graph_config.decode.bs == list(range(1, largest + 1))
    # With that flag, ragged verification would fail, and a size that the ranks cannot split would get no graph.
    assert not settings.disable_cuda_graph_padding


def test_no_graph_runs_in_the_place_of_another(resolved, models):
    os.environ["SGLANG_ENABLE_CUDA_GRAPH_DEDUP"] = "1"
    resolved(models["qwen3_moe"])
    assert not envs.SGLANG_ENABLE_CUDA_GRAPH_DEDUP.get()


def test_nothing_gives_up_during_a_long_step_or_load(resolved, models):
    from sglang.srt.entrypoints import http_server
    from sglang.srt.model_executor.model_runner_components import load_model_utils

    assert resolving_view(resolved(models["qwen3_moe"])).watchdog_timeout == 3600
    assert http_server.HEALTH_CHECK_TIMEOUT == load_model_utils.UNBALANCED_MODEL_LOADING_TIMEOUT_S == 3600
    assert not envs.SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION.get()


@pytest.mark.usefixtures("graphs_allowed")
def test_only_deferral_rules_out_graphs_of_part_of_a_pass(resolved, models):
    model, breakable = models["qwen3_moe"], ["--cuda-graph-backend-prefill", "breakable"]
    assert resolving_view(resolved(model, *breakable)).cuda_graph_config.prefill.backend == "breakable"
    assert resolving_view(resolved(model, *DEFERRAL)).disable_prefill_cuda_graph
    with pytest.raises(ValueError, match="use --cuda-graph-backend-prefill disabled"):
        resolved(model, *DEFERRAL, *breakable)
    with pytest.raises(ValueError, match="use --cuda-graph-backend-decode full"):
        resolved(model, *DEFERRAL, "--cuda-graph-backend-decode", "breakable")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--tp-size 2 --ep-size 2", "--ep-size 2 .* use --tp-size alone"),
        ("--tp-size 2 --moe-dp-size 2", "--moe-dp-size 2 .* use --tp-size alone"),
        ("--tp-size 2 --dwdp-size 2", "--dwdp-size 2 .* use --tp-size alone"),
        ("--moe-a2a-backend deepep", "deepep .* use none"),
        ("--moe-runner-backend flashinfer_cutedsl --kt-num-gpu-experts 2", "cutedsl .* use flashinfer_cutlass"),
        ("--enable-eplb", "--enable-eplb .* leave it out"),
        ("--enforce-shared-experts-fusion", "--enforce-shared-experts-fusion .* leave it out"),
        ("--enable-paged-experts", "--enable-paged-experts .* leave it out"),
        ("--cuda-graph-persistence save", "--cuda-graph-persistence .* leave it out"),
        ("--pp-size 2 --kt-max-deferred-experts-per-token 1", "next pipeline stage: leave out"),
        ("--kt-method AMXINT4", "converted.*published checkpoint"),
    ],
)
def test_what_it_cannot_make_right_is_refused(resolved, models, arguments, advice):
    with pytest.raises(ValueError, match=advice):
        resolved(models["deepseek_v3"], *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "stage", "replica", "share"),
    [
        ("--tp-size 4", 0, None, (0, 1, 4)),
        ("--tp-size 2 --attn-dp-size 2", 0, 0, (0, 1, 2)),
        ("--tp-size 2 --dp-size 3", 0, 2, (2, 3, 2)),
        ("--pp-size 2 --dp-size 2", 1, 1, (3, 4, 1)),
        ("--pp-size 4 --nnodes 2 --dist-init-addr 127.0.0.1:1", 3, None, (1, 2, 1)),
        ("--tp-size 4 --nnodes 2 --dist-init-addr 127.0.0.1:1", 0, None, (0, 1, 2)),
    ],
)
def test_replicas_and_stages_share_the_host(resolved, models, arguments, stage, replica, share):
    from hostmoe.sglang._backend import Share
    from hostmoe.sglang._method import share_of_this_scheduler

    server_args = resolved(models["qwen3_moe"], *arguments.split())
    ranks = SpawnRanks(spawn_world_rank(server_args, tp_rank=0, pp_rank=stage), dp_rank=replica, gpu_id=0)
    try:
        publish(server_args, role="scheduler", ranks=ranks)
        assert share_of_this_scheduler() == Share(*share)
    finally:
        reset_context()


def test_it_exits_if_a_hooked_name_has_moved(resolved, monkeypatch):
    from hostmoe.sglang._plugin import register

    monkeypatch.delattr("sglang.srt.arg_groups.pipeline.run_resolution_pipeline")
    with pytest.raises(SystemExit, match="run_resolution_pipeline.*Install sglang==1.0.1"):
        register()
