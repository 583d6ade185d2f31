import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final

__version__: str

def _check_free_memory(size: int, /) -> None: ...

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
    @property
    def includes_router_scales(self) -> bool:
        """Whether they apply the router's scale for each expert, as Gemma 4's do in GGUF. Leave it out then."""

@final
class StoredTensor:
    """A tensor, or one expert's slice of one, exactly as the file has it."""

    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def data(self) -> bytes: ...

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
    def tensors(self, layer: int, expert: int) -> list[StoredTensor]:
        """Copies of all that the files hold for one expert."""

@final
class Counters:
    """What a layer or a backend has done so far, as in the C++ Counters."""

    @property
    def calls(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...
    @property
    def queued_ns(self) -> int: ...
    @property
    def computing_ns(self) -> int: ...
    @property
    def sleeps(self) -> int: ...
    @property
    def wake_ups(self) -> int: ...

@final
class MatrixCopy:
    """Asks Layer.write_experts for one matrix, as the C++ MatrixCopy does.

    Each array is contiguous host memory of any element type, or its address, of the size that Layer.copy_bytes gives.
    """

    def __init__(
        self,
        expert: int,
        matrix: Literal["gate", "up", "down"],
        codes: _Array | int | None = None,
        scales: _Array | int | None = None,
        zero_points: _Array | int | None = None,
        *,
        shard: int = 0,
        shards: int = 1,
        scale_type: Literal["f32", "bf16", "f16"] | None = None,
    ) -> None: ...

@final
class Future:
    """A call in progress, which keeps its arrays alive. Dropping it waits for the call."""

    def ready(self) -> bool: ...
    def wait(self) -> Any:
        """Returns the output, or raises what made the call fail. Ctrl-C cancels the call."""
    def wait_for(self, seconds: float) -> bool:
        """Waits for at most so long, and returns whether it is ready."""
    def cancel(self) -> None:
        """Has the call end as soon as it can. Unless it was done by then, `wait` raises an Error of kind cancelled."""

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
        adds_to_output: bool = False,
        background: bool = False,
    ) -> _A:
        """Computes arrays in host memory, and returns the output. Other calls overtake one in the background."""
    def submit(
        self,
        hidden_states: _Array,
        expert_ids: _Array,
        router_weights: _Array,
        *,
        output: _Array | None = None,
        skipped_experts: _Array | None = None,
        adds_to_output: bool = False,
        background: bool = False,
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

        The layer keeps host arrays, and tensors while another stream is current, until the stream has passed the join
        or the graph is gone. Other tensors are safe from their allocator once `join` returns, if they were made on this
        stream. A graph needs those to live as long as it does, or to come from its own pool.
        """
    def join(self, stream: int | _TorchStream) -> Any:
        """Makes the stream wait for that call, and returns its output at once."""
    def fetch(self, experts: Sequence[int]) -> None:
        """For a layer in place, starts reading these experts from disk, if they are not in memory."""
    def expert_hits(self) -> list[int]:
        """For each expert, how many slots have named it since the load."""
    def reset_expert_hits(self) -> list[int]:
        """Returns the same, and counts from 0 again."""
    def drop_experts(self, experts: Sequence[int]) -> None:
        """Leaves these out from now on, and frees their memory. It waits for the layer's earlier calls."""
    def load_experts(self, source: Experts, experts: Sequence[int]) -> None:
        """Takes experts that were dropped or left out, from what the layer was loaded from."""
    def write_experts(self, copies: Sequence[MatrixCopy]) -> Future:
        """Starts writing matrices into the caller's memory, in their checkpoint's encoding."""
    def copy_bytes(self, copy: MatrixCopy) -> tuple[int, int, int]:
        """The sizes that its codes, scales and zero points must have."""
    def counters(self) -> Counters: ...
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
        graphs_share_staging: bool = False,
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
    def counters(self) -> Counters: ...
    def start_trace(self) -> None: ...
    def stop_trace(self) -> str:
        """Returns the calls, phases and tiles since the start, as JSON that Perfetto opens."""
    def shut_down(self, *, cancel: bool = False) -> None:
        """Finishes the calls already submitted, or cancels them, and stops the workers."""
