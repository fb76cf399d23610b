from typing import Any, TypeAlias

_Items: TypeAlias = tuple[Any, ...]

__version__: str
PATTERN_KINDS: tuple[str, ...]

def available_isas() -> list[str]:
    """The instruction sets that this processor runs."""

def current_isa() -> str:
    """The instruction set that the CPU kernels use."""

def use_isa(name: str) -> None:
    """Makes the CPU kernels use an available one."""

def built_with_cuda() -> bool:
    """Whether this build has the CUDA kernels."""

def probe_multiply_add(dtype: str, rounds: int) -> float:
    """Runs multiply-adds for "float32", "bfloat16", ... and returns the operations done."""

def probe_read(data: Any) -> float:
    """Sums a contiguous float32 tensor or array on the CPU."""

def plain_requires_grad(tensors: _Items, required: int, /) -> bool | None:
    """Whether any tensor requires a gradient, or None unless a kernel can read them all as they
    are. Items after the first `required` may be None."""

def rotary_embedding(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def rotary_embedding_backward(
    tensors: _Items, options: _Items, results: _Items, upstream: _Items, gradients: _Items, /
) -> None: ...
def gather_tokens(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def gather_tokens_backward(
    tensors: _Items, options: _Items, results: _Items, upstream: _Items, gradients: _Items, /
) -> None: ...
def compaction_index(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def lsh_buckets(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def merge_positions(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def pad_index(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def sort_buckets(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def attention(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def attention_backward(
    tensors: _Items, options: _Items, results: _Items, upstream: _Items, gradients: _Items, /
) -> None: ...
def merge_attention(tensors: _Items, options: _Items, results: _Items, /) -> None: ...
def merge_attention_backward(
    tensors: _Items, options: _Items, results: _Items, upstream: _Items, gradients: _Items, /
) -> None: ...
