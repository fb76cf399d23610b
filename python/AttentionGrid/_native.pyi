from collections.abc import Callable
from typing import Any, TypeAlias

_Items: TypeAlias = tuple[Any, ...]

__version__: str
OP_NAMES: tuple[str, ...]
PATTERN_KINDS: tuple[str, ...]
XLA_CPU_HANDLER: Any
XLA_CUDA_HANDLER: Any

def available_isas() -> list[str]:
    """Lists the instruction sets that this build has kernels for and this processor can run.

    Returns:
        Their names, such as `"baseline"`, `"avx2"`, `"avx512"`, `"avx512_bf16"` and `"neon"`.

    Examples:
        >>> "baseline" in ag.available_isas()
        True
    """

def current_isa() -> str:
    """Names the instruction set that the CPU kernels use.

    At first this is the fastest one, unless the environment variable `ATTENTIONGRID_ISA` names
    another.

    Returns:
        One of the names from [`available_isas`][AttentionGrid.available_isas].

    Examples:
        >>> ag.current_isa() in ag.available_isas()
        True
    """

def use_isa(name: str) -> None:
    """Makes the CPU kernels of the whole process use another instruction set.

    The backward pass of attention keeps the instruction set of its forward pass.

    Args:
        name: One of the names from [`available_isas`][AttentionGrid.available_isas].

    Raises:
        ValueError: The name is not among them.

    Examples:
        >>> fastest = ag.current_isa()
        >>> ag.use_isa("baseline")
        >>> ag.current_isa()
        'baseline'
        >>> ag.use_isa(fastest)
    """

def built_with_cuda() -> bool:
    """Tells whether this build has the CUDA kernels.

    Returns:
        True if it has them, whether or not a GPU is present.

    Examples:
        >>> ag.built_with_cuda() in (False, True)
        True
    """

def prepare_pages(tensors: _Items, /) -> None:
    """Makes the first writes to large, new tensors on the CPU cheaper. Items may be None."""

def probe_multiply_add(dtype: str, rounds: int) -> float:
    """Runs multiply-adds for "float32", "bfloat16", ... and returns the operations done."""

def time_ops(call: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """The result of `call()`, and the seconds that its ops took in C++, `repeats` times each."""

def time_tasks(
    call: Callable[[], Any], workers: int
) -> tuple[float, list[tuple[int, list[float]]]]:
    """Runs `call()` on this thread as if on `workers`. Returns the processor time of its ops, and
    for each parallel loop the number of workers and the time of each task."""

def probe_read(data: Any) -> float:
    """Sums a contiguous float32 tensor or array on the CPU."""

def are_plain(tensors: _Items, /) -> bool:
    """Whether a kernel can read the tensors as they are. Items may be None."""

def use_torch_internals(*functions: Callable[..., Any]) -> None:
    """Hands over what bindings/torch.cpp calls `Internals`."""

def plan_cache_info() -> tuple[int, int, int, int, int]: ...
def set_plan_cache_limit(max_bytes: int, /) -> None: ...
def memory_order(shape: tuple[int, ...], strides: tuple[int, ...], /) -> list[int]:
    """The axes of a result that follows a tensor with this layout, the outermost first."""

class Step:
    """No plan that this thread builds is freed with its tensors until the block ends."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Op:
    """An op of src/ops/schemas. bindings/eager.h and shapes.h say what the methods do."""

    def __init__(self, name: str, caller: str, names: dict[str, str], /) -> None: ...
    def signature(self) -> _Items: ...
    def infer(
        self, tensors: _Items, options: _Items, shapes: _Items, symbolic: _Items, checks: bool, /
    ) -> list[tuple[str, _Items, int]]: ...
    def try_forward(self, *arguments: Any) -> _Items | None: ...
    def forward(self, tensors: _Items, options: _Items, count: int, records: bool, /) -> _Items: ...
    def backward(self, *groups: _Items | list[int]) -> _Items: ...
    def try_backward(self, *groups: _Items) -> _Items | None: ...
    def run_into(self, *groups: _Items) -> None: ...
