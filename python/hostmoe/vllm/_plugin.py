"""Attaches to vLLM, which has no interface for experts on the host, by wrapping some of its methods."""

import functools
import inspect
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import vllm

from .. import Error
from .._runtimes import log

TESTED_VERSIONS = ("0.32.0", "0.36.0")

MOE = "vllm.model_executor.layers.fused_moe"
# What the plug-in wraps, overrides or reads, with the parameters that it relies on.
HOOKS = {
    "vllm.engine.arg_utils:EngineArgs.create_engine_config": None,
    "vllm.engine.arg_utils:EngineArgs.numa_bind": None,
    "vllm.engine.arg_utils:EngineArgs.get_batch_defaults": "world_size",
    "vllm.compilation.backends:model_tag": None,
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model": "self vllm_config model_config prefix",
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model": None,
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights": "self model_config model",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights": (
        "self model_name_or_path subfolder revision fall_back_to_pt allow_patterns_overrides"
    ),
    "vllm.transformers_utils.repo_utils:list_filtered_repo_files": None,
    "vllm.model_executor.layers.quantization.online.base:OnlineQuantizationConfig.resolve_quant_method_cls": (
        "self layer_cls prefix"
    ),
    "vllm.v1.engine.core:EngineCore.sleep": None,
    "vllm.v1.worker.worker_base:WorkerBase.sample_tokens": None,
    "vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model": None,
    f"{MOE}.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": (
        "self layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{MOE}.fused_moe_method_base:FusedMoEMethodBase.mk_can_overlap_shared_experts": None,
    f"{MOE}.runner.shared_experts:SharedExperts.forward": "self shared_experts_input order",
    f"{MOE}.runner.shared_experts:SharedExpertsOrder.MK_INTERNAL_OVERLAPPED": None,
}


def misfit(cause: str) -> Error:
    return Error(
        f"hostmoe's plug-in does not fit vLLM {vllm.__version__}: {cause}. Install vLLM "
        f"{' or '.join(TESTED_VERSIONS)}, or unset HOSTMOE_VLLM",
        kind="unsupported",
    )


def check_hooks() -> None:
    for name, parameters in HOOKS.items():
        try:
            hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise misfit(f"{name} is missing") from error
        if parameters is not None and list(inspect.signature(hook).parameters) != parameters.split():
            raise misfit(f"{name} has other parameters")


@contextmanager
def keeping_break_points() -> Iterator[None]:
    """Our imports bring in vLLM's attention earlier than its own would.

    Version 0.32 makes attention a break in CUDA graphs only if this variable is set at the import, and for some models
    sets it itself, later. A break point does nothing unless such a graph is being captured.
    """
    name = "VLLM_USE_BREAKABLE_CUDAGRAPH"
    is_unset = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[name]


def wrap_arguments() -> None:
    from vllm.engine.arg_utils import EngineArgs

    from ._gpu import limit_graphs
    from ._settings import adjust_arguments, check_config

    stock_config = EngineArgs.create_engine_config

    @functools.wraps(stock_config)
    def create_engine_config(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
            log.warning("hostmoe was tested with vLLM %s, not %s", " and ".join(TESTED_VERSIONS), vllm.__version__)
        adjust_arguments(self)
        limit_graphs(self)
        config = stock_config(self, *arguments, **keywords)
        check_config(config)
        return config

    EngineArgs.create_engine_config = create_engine_config


def wrap_loader() -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    from ._loading import current_load, loading
    from ._method import check_built_model, report_load

    stock_load, stock_create = BaseModelLoader.load_model, BaseModelLoader.create_model

    @functools.wraps(stock_load)
    def load_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with loading(self, vllm_config, model_config) as load:
            model = stock_load(self, vllm_config, model_config, prefix)
        for scales in load.router_scales:
            scales.data.fill_(1)
        report_load(vllm_config)
        return model

    @functools.wraps(stock_create)
    def create_model(*arguments: Any, **keywords: Any) -> Any:
        model = stock_create(*arguments, **keywords)
        if load := current_load.get():
            check_built_model(load, model)
        return model

    BaseModelLoader.load_model, BaseModelLoader.create_model = load_model, create_model


def wrap_layers() -> None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from ._method import check_bypass, method_for

    stock_method, stock_init = RoutedExperts._get_quant_method, RoutedExperts.__init__

    @functools.wraps(stock_method)
    def get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        return method_for(self) or stock_method(self, prefix, quant_config, moe_config)

    @functools.wraps(stock_init)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock_init(self, *arguments, **keywords)
        check_bypass(self)

    # vLLM's registry of layers goes by the exact class, so a model's own subclass would reach the GPU unnoticed.
    RoutedExperts._get_quant_method, RoutedExperts.__init__ = get_quant_method, init


def wrap_engine() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from ._settings import refusal
    from ._steps import checking

    stock_sleep = EngineCore.sleep

    @functools.wraps(stock_sleep)
    def sleep(self: Any, level: int = 1, *arguments: Any, **keywords: Any) -> Any:
        if level > 1:
            raise refusal(f"sleep level {level}, after which all weights must be loaded again", "use level 1")
        return stock_sleep(self, level, *arguments, **keywords)

    def sample_tokens(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self.worker.sample_tokens(*arguments, **keywords)

    EngineCore.sleep = sleep
    WorkerWrapperBase.execute_model = checking(WorkerWrapperBase.execute_model)
    WorkerWrapperBase.sample_tokens = checking(sample_tokens)


def wrap_for_gpu_tier() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from . import _gpu, _steps

    stock_defaults, stock_execute = EngineArgs.get_batch_defaults, WorkerWrapperBase.execute_model

    def get_batch_defaults(world_size: int) -> Any:
        tokens, requests = stock_defaults(world_size)
        return _gpu.with_larger_chunks(tokens), requests

    def determine_available_memory(self: Any) -> int:
        _steps.is_profiling = True
        try:
            available = self.worker.determine_available_memory()
        finally:
            _steps.is_profiling = False
        self.hostmoe_tier, left = _gpu.start(self.worker, available)
        return left

    @functools.wraps(stock_execute)
    def execute_model(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if (tier := vars(self).get("hostmoe_tier")) is not None:
            tier.before_replay()
        return stock_execute(self, *arguments, **keywords)

    EngineArgs.get_batch_defaults = staticmethod(get_batch_defaults)
    WorkerWrapperBase.determine_available_memory = determine_available_memory
    WorkerWrapperBase.execute_model = execute_model


@functools.cache  # vLLM may load its plug-ins more than once in a process.
@keeping_break_points()
def register() -> None:
    check_hooks()
    try:
        for wrap in (wrap_arguments, wrap_loader, wrap_layers, wrap_engine, wrap_for_gpu_tier):
            wrap()
    except ImportError as error:
        raise misfit(str(error)) from error
