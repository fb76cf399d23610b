"""CPU kernels for the operators behind `torch.nn.attention.varlen`. PyTorch has them for CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import patterns
from ..integrations.flash_attn import flash_attn_varlen_func
from ..integrations.flash_attn.conventions import reach
from ..ops.attention import attention_op

_OP = "varlen_attn"


def _require_packed(offsets: Tensor | None, dropout_p: float, **absent: Any) -> None:
    """Refuses what the operators can express and `varlen_attn` cannot."""
    given = [name for name, x in absent.items() if x is not None and x is not False]
    if offsets is None:
        given.append("a batch without offsets")
    if dropout_p > 0:
        given.append("dropout")
    if given:
        raise NotImplementedError(f"{_OP}: {given[0]} is not implemented on the CPU")


def _window(left: int | None, right: int | None) -> tuple[int, int]:
    return -1 if left is None else left, -1 if right is None else right


def _used_keys(offsets: Tensor, used: Tensor) -> Tensor:
    """The indices of the first `used[b]` keys of each sequence b."""
    if used.shape != offsets[1:].shape or ((used < 0) | (used > offsets.diff())).any():
        raise ValueError(
            f"{_OP}: seqused_k must hold a count for each sequence, from 0 to its length in "
            f"cu_seq_k, got {used}"
        )
    skipped = (offsets[:-1] - (used.cumsum(0) - used)).repeat_interleave(used)
    return skipped + torch.arange(len(skipped))


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """`num_splits` exists to make results repeatable, as ours always are."""
    _require_packed(
        offsets_q, dropout_p, return_debug_mask=return_debug_mask, alibi_slopes=alibi_slopes
    )
    if seqused_k is None and (offsets_k is None or block_table is not None):
        raise ValueError(f"{_OP}: seqused_k must be given with a block_table or without cu_seq_k")
    if seqused_k is not None:
        if block_table is None:
            if offsets_k is None:
                raise ValueError(f"{_OP}: cu_seq_k must be given unless block_table is, got None")
            used = _used_keys(offsets_k, seqused_k)
            k, v = k[used], v[used]
        offsets_k = F.pad(seqused_k.cumsum(0), (1, 0))
    with torch.no_grad():
        out, lse, _ = flash_attn_varlen_func(
            *(q, k, v, offsets_q, offsets_k, max_q, max_k),
            softmax_scale=scale,
            causal=is_causal,
            window_size=_window(window_size_left, window_size_right),
            return_attn_probs=True,
            block_table=block_table,
        )
    seed = torch.zeros(2, dtype=torch.uint64)
    return _laid_out_as(q, out), lse.float(), seed, seed.new_zeros(()), q.new_empty(0)


def _forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, lse, *_ = _forward(*args, **kwargs)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(
            f"{_OP}: out must be {result.dtype} of shape {list(result.shape)}, "
            f"got {out.dtype} of shape {list(out.shape)}"
        )
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *seed: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Runs the forward pass again, since PyTorch does not keep each row's maximum and sum apart."""
    _require_packed(offsets_q, dropout_p, grad_logsumexp=grad_logsumexp)
    window = reach(_OP, is_causal, _window(window_size_left, window_size_right))
    pattern = patterns.ragged(offsets_q, offsets_k, *window)
    grad_out, *inputs = (x.transpose(0, 1)[None] for x in (grad_out, q, k, v))
    call = attention_op.bind(**dict(zip("qkv", inputs, strict=True)), pattern=pattern, scale=scale)
    results = attention_op.run_forward(*call, attention_op.result_count)
    gradients = attention_op.run_backward(*call, results, (grad_out, None), [0, 1, 2])
    pairs = zip((q, k, v), gradients, strict=False)
    return tuple(_laid_out_as(x, gradient[0].transpose(0, 1)) for x, gradient in pairs)


def _laid_out_as(x: Tensor, result: Tensor) -> Tensor:
    """`result` with its axes in memory in the order of those of `x`, as a compiler expects."""
    order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
    return result.permute(order).contiguous().permute([order.index(i) for i in range(x.ndim)])


KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
}
