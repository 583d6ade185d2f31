"""A model's FusedMoE in SGLang's CPU engine, built by SGLang's loader."""

import logging
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..compare.engine import CannotRun
from .entries import Side
from .problem import StoredProblem
from .torch_host import TorchHost

# SGLang imports its kernels for AMX even where it will not call them, and PyPI has no build of them.
MISSING_KERNELS = Path(__file__).parents[2] / "tests/integrations/sglang/shim"


class Engine(TorchHost):
    def __init__(self, side: Side) -> None:
        self.is_ours = side.is_ours
        logging.basicConfig(level=logging.INFO)  # As a server does, so that the start-up line appears.
        sys.path.append(str(MISSING_KERNELS))
        # That folder also has a plug-in, which would slow down SGLang's own path.
        os.environ.update(SGLANG_PLUGINS="hostmoe", HOSTMOE_SGLANG=str(int(side.is_ours)))
        os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
        resolve_name("sglang.srt.plugins:load_plugins")()
        self.routing = resolve_name("sglang.srt.layers.moe.topk:StandardTopKOutput")
        resolve_name("sglang.srt.models.registry")  # It imports every model, which the load would otherwise do.

    def load(self, problem: StoredProblem, threads: int) -> None:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (problem.folder / f"store-{os.getpid()}").as_uri()
        words = ["--model-path", str(problem.folder), "--device", "cpu", "--attention-backend", "torch_native"]
        arguments = resolve_name("sglang.srt.server_args:prepare_server_args")([*words, "--skip-tokenizer-init"])
        arguments.resolve_once()
        context = resolve_name("sglang.srt.runtime_context")
        context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=0, gpu_id=0))
        start_ranks = resolve_name("sglang.srt.distributed.bootstrap:init_parallel_runtime")
        start_ranks(server_args=arguments, device="cpu", dist_port=0)
        model = resolve_name("sglang.srt.model_loader:get_model")(
            model_config=resolve_name("sglang.srt.configs.model_config:ModelConfig")(str(problem.folder)),
            load_config=resolve_name("sglang.srt.configs.load_config:LoadConfig")(),
            device_config=resolve_name("sglang.srt.configs.device_config:DeviceConfig")("cpu"),
        )
        self.layer = model.model.layers[0].mlp.experts
        if type(self.layer.quant_method).__module__.startswith("hostmoe") != self.is_ours:
            raise CannotRun(f"SGLang has chosen {type(self.layer.quant_method).__name__}")

    def experts(self, states: Any, ids: Any, weights: Any) -> Any:
        return self.layer(states, self.routing(weights, ids, None))
