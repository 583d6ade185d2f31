import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final

__version__: str

class _Array(Protocol):
    """A NumPy array, a PyTorch tensor, or anything else that DLPack exports."""

    def __dlpack__(self) -> Any: ...

class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...

_A = TypeVar("_A", bound=_Array)
_Kind: TypeAlias = Literal[
    "swiglu",
    "swiglu_capped",
    "swiglu_oai",
    "geglu",
    "relu2",
    "situ",
    "reglu",
    "geglu_erf",
    "silu",
    "relu",
    "gelu",
    "gelu_erf",
]

@final
class Activation:
    """What turns the products of gate and up into the input of down. A limit of 0 means 7 for swiglu_oai, else none."""

    def __init__(self, kind: _Kind = "swiglu", *, limit: float = 0.0, alpha: float = 1.702) -> None: ...
    @property
    def kind(self) -> _Kind: ...
    @property
    def limit(self) -> float: ...
    @property
    def alpha(self) -> float: ...

@final
class Projection:
    """Weights with a format, scales or a bias.

    With a format such as "q4_k", `weights` is uint8 [experts, outputs, bytes in a row]. `scales` is float32 [experts]
    or [experts, outputs], and `bias` float32 [experts, outputs].
    """

    def __init__(
        self, weights: _Array, format: str | None = None, *, scales: _Array | None = None, bias: _Array | None = None
    ) -> None: ...

@final
class Experts:
    """Weights, not copied: gate and up [experts, intermediate, hidden], down [experts, hidden, intermediate].

    A bare array is float32, float16, bfloat16, float8_e4m3fn or int8. Each expert's matrix must be contiguous.
    """

    def __init__(
        self,
        gate: _Array | Projection | None,
        up: _Array | Projection,
        down: _Array | Projection,
        *,
        activation: Activation | None = None,
        router_weight_on_input: bool = False,
    ) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def activation(self) -> Activation: ...

@final
class Checkpoint:
    """A GGUF model or a Hugging Face folder. Opening it reads only its headers."""

    def __init__(self, path: str | os.PathLike[str]) -> None: ...
    @property
    def files(self) -> list[pathlib.Path]: ...
    @property
    def layers(self) -> list[int]:
        """Those that have routed experts."""
    @property
    def top_k(self) -> int | None: ...
    def experts(self, layer: int, activation: Activation | None = None) -> Experts:
        """Maps one layer's experts. An activation replaces the architecture's, and is needed for an unknown one."""

@final
class Future:
    """A call in progress, which keeps its arrays alive. Dropping it waits for the call."""

    def ready(self) -> bool: ...
    def wait(self) -> Any:
        """Returns the output, or raises what made the call fail."""

@final
class Layer:
    """Packed experts. For each token, a call sums `router_weight * expert(hidden_state)` over its slots.

    hidden_states and output are [tokens, hidden], and router_weights [tokens, top_k], in float32, bfloat16 or float16.
    expert_ids is [tokens, top_k] in int32 or int64; -1 or the expert count marks an unused slot. skipped_experts is
    bool or uint8 [experts]. Without `output`, one like hidden_states is made. No gradient is recorded.
    """

    def forward(
        self,
        hidden_states: _A,
        expert_ids: _Array,
        router_weights: _Array,
        *,
        output: _A | None = None,
        skipped_experts: _Array | None = None,
    ) -> _A:
        """Computes arrays in host memory, and returns the output."""
    def submit(
        self,
        hidden_states: _Array,
        expert_ids: _Array,
        router_weights: _Array,
        *,
        output: _Array | None = None,
        skipped_experts: _Array | None = None,
    ) -> Future:
        """Starts the same. The inputs must stay unchanged until the future is ready."""
    def enqueue(
        self,
        stream: int | _TorchStream,
        hidden_states: _Array,
        expert_ids: _Array,
        router_weights: _Array,
        *,
        output: _Array | None = None,
        skipped_experts: _Array | None = None,
        deferred_experts: int = 0,
    ) -> None:
        """Puts a call on a CUDA stream. Its arrays are device or pinned memory; with pinned states, give an output.

        The layer keeps them until `join` returns. That is enough for device tensors that were made on this stream.
        Keep any others, and the arrays of a graph, until the stream has passed the call.
        """
    def join(self, stream: int | _TorchStream) -> Any:
        """Makes the stream wait for that call, and returns its output at once."""
    def fetch(self, experts: Sequence[int]) -> None:
        """For a layer in place, starts reading these experts from disk, if they are not in memory."""
    def expert_hits(self) -> list[int]:
        """For each expert, how many slots have named it since the load."""
    @property
    def expert_count(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...

@final
class BackendInfo:
    @property
    def isa(self) -> str: ...
    @property
    def cpus(self) -> list[int]:
        """Each worker's."""
    @property
    def pinned(self) -> bool: ...
    @property
    def notes(self) -> list[str]: ...
    @property
    def warnings(self) -> list[str]: ...

class Backend:
    def __init__(
        self,
        *,
        threads: int = 0,
        cpus: Sequence[int] = (),
        nodes: Sequence[int] = (),
        rank: int = 0,
        ranks: int = 1,
        pin: bool = True,
        share_cores: bool = False,
        spin_us: int | None = None,
        isa: str = "",
        handoff: Literal["automatic", "memory_operations", "host_functions"] = "automatic",
        staging_tokens: int = 2048,
        workspace_limit: int = 0,
        huge_pages: bool = True,
    ) -> None:
        """The options are those of the C++ BackendOptions.

        `share_cores` is for a model whose other layers PyTorch runs on the same cores: its threads then sleep during
        Layer.forward, and ours soon after.
        """
    def _load(
        self,
        experts: Experts,
        precise: bool,
        kernels: str,
        layout: str,
        quantize_bits: int,
        expert_map: Sequence[int],
        left_out: Sequence[int],
        check_memory: bool,
        progress: Callable[[int, int], object],
    ) -> Layer: ...
    def info(self) -> BackendInfo: ...
    def check_streams(self) -> None:
        """Raises the error of a call that failed on a CUDA stream, if nothing has reported it yet."""
    def shut_down(self) -> None:
        """Finishes the calls already submitted, and stops the workers."""
