"""A drop-in for `torch.nn.MultiheadAttention`."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import patterns
from ..ops import jagged
from ..ops.attention import attention_op
from ..ops.deferral import reason_to_defer
from ..ops.reporting import count_passed_over
from ..ops.weights import attention_weights
from .causal_masks import is_small_triangle
from .checks import refusal, wrong_shape
from .fusing import plain_weights
from .padding import is_readable

_FEW_PAIRS = 2048


class MultiheadAttention(nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`, with its arguments, masks and parameters.

    A query that sees nothing attends to nothing, where PyTorch can give NaN.

    Args:
        *args: Those of PyTorch's module, starting with `embed_dim` and `num_heads`.
        **kwargs: Those of PyTorch's module, such as `batch_first`.

    Examples:
        >>> layer, x = ag.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 5, 16)
        >>> layer(x, x, x, need_weights=False)[0].shape
        torch.Size([2, 5, 16])
    """

    _may_defer = False
    """A swapped module leaves to PyTorch what we are not known to do faster."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(_insist_on_being_called)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Computes attention as PyTorch's module does.

        In a boolean mask True hides a key, and a floating-point mask is added to the logits.

        Args:
            query: `[Nq, B, C]`, or `[B, Nq, C]` if `batch_first`, or `[Nq, C]`, or a nested tensor.
            key: The `Nk` tokens that give the keys, in the same layout.
            value: The `Nk` tokens that give the values, in the same layout.
            key_padding_mask: A mask `[B, Nk]`, or `[Nk]` without a batch.
            need_weights: Whether to return the weights, which takes quadratic memory. Pass False
                for speed.
            attn_mask: A mask `[Nq, Nk]` or `[B * H, Nq, Nk]`.
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: A promise that `attn_mask` is the causal mask, which may then be left out.

        Returns:
            The output in the shape of `query`, and None or the weights, `[B, Nq, Nk]` or
                `[B, H, Nq, Nk]`.
        """
        if query.is_nested or key.is_nested or value.is_nested:
            unsupported = {
                "key_padding_mask": key_padding_mask is not None,
                "attn_mask": attn_mask is not None,
                "need_weights=True": need_weights,
            }
            return self._attend_nested(query, key, value, is_causal, unsupported), None
        batched = query.ndim == 3
        q, k, v = self._project(query, key, value)
        (batch, _, queries, _), keys = q.shape, k.shape[2]
        if key_padding_mask is not None:
            key_padding_mask = key_padding_mask if batched else key_padding_mask[None]
            _check_mask("key_padding_mask", key_padding_mask, (batch, keys))
        if attn_mask is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            _check_mask("attn_mask", attn_mask, *shapes)

        added = (self.bias_k is not None) + bool(self.add_zero_attn)
        if added:
            k, v = self._extend(k, self.bias_k), self._extend(v, self.bias_v)
        causal = is_causal and not (added or need_weights)
        # `is_causal` promises that `attn_mask` is the causal one. PyTorch reads the mask all the
        # same beside padding, and in the fused layers that it runs for inference.
        is_fused = self.batch_first and not (self.training or q.requires_grad)
        if attn_mask is not None and not added and _is_small_and_causal(attn_mask):
            causal = True
        elif causal and attn_mask is not None and (key_padding_mask is not None or is_fused):
            causal = _is_causal(attn_mask)
        if causal:
            attn_mask = None
        elif is_causal and attn_mask is None:
            attn_mask = q.new_ones(queries, keys, dtype=torch.bool).triu(1)
        mask, bias = self._join_masks(key_padding_mask, attn_mask, added)

        dropout = self.dropout if self.training else 0.0
        attend = _attend
        if self._may_defer and (reason := reason_to_defer(q)):
            count_passed_over(reason)
            attend = _attend_in_pytorch
        heads, weights = attend((q, k, v), mask, bias, causal, dropout, need_weights)

        rows = (
            heads.transpose(1, 2) if self.batch_first or not batched else heads.permute(2, 0, 1, 3)
        )
        plain, rows = plain_weights(self, ("out_proj",)), rows.flatten(2)
        out = self.out_proj(rows) if plain is None else F.linear(rows, *plain[0])
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        return (out, weights) if batched else (out[0], None if weights is None else weights[0])

    def _attend_nested(
        self, query: Any, key: Any, value: Any, causal: bool, unsupported: dict[str, bool]
    ) -> Tensor:
        """Sequences [B, j, C], as one row with no padding."""
        # `nn.TransformerEncoder` makes these to drop its padding in inference.
        is_strided = query is key and key is value and query.layout is torch.strided
        for name, x in (("query", query), ("key", key), ("value", value)):
            if not (is_strided or x.layout is torch.jagged) or x.ndim != 3:
                raise ValueError(
                    f"MultiheadAttention: got a nested tensor, but {name} is not a jagged one "
                    "[B, j, C]; expected three such, or one strided nested tensor for all three"
                )
        unsupported["batch_first=False"] = not self.batch_first
        unsupported["add_bias_kv or add_zero_attn"] = self.bias_k is not None or self.add_zero_attn
        if given := [name for name, is_given in unsupported.items() if is_given]:
            raise ValueError(f"MultiheadAttention: nested tensors cannot be used with {given[0]}")
        if is_strided:
            return self._attend_strided(query, causal)
        pattern = jagged.pattern_of("MultiheadAttention", query, key, value, causal, top_left=True)
        rows = query.values()
        others = (rows if x is query else x.values() for x in (key, value))
        return jagged.nest_like(query, self._attend_rows(pattern, rows, *others))

    def _attend_strided(self, x: Tensor, causal: bool) -> Tensor:
        if self._may_defer and not causal and (reason := reason_to_defer(x)):
            count_passed_over(reason)
            return super().forward(x, x, x, need_weights=False)[0]
        sequences = x.unbind()
        lengths, rows = [y.shape[0] for y in sequences], torch.cat(sequences)
        offsets = torch.tensor([0, *accumulate(lengths)], device=x.device)
        pattern = patterns.ragged(offsets, offsets, right=0 if causal else None)
        out = self._attend_rows(pattern, rows, rows, rows)
        return torch.nested.as_nested_tensor(list(out.split(lengths)))

    def _attend_rows(self, pattern: patterns.Pattern, *rows: Tensor) -> Tensor:
        """For query, key and value [N, C]."""
        q, k, v = self._project(*rows)
        dropout = self.dropout if self.training else 0.0
        heads = attention_op(q=q, k=k, v=v, pattern=pattern, dropout=dropout)[0]
        return self.out_proj(heads[0].transpose(0, 1).flatten(1))

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """q, k and v as [B, H, N, D]."""
        heads, size = self.num_heads, self.head_dim
        is_self = query is key and key is value and self._qkv_same_embed_dim
        if is_self and query.ndim == 3 and (shape := query.shape)[2] == self.embed_dim:
            qkv = F.linear(query, self.in_proj_weight, self.in_proj_bias)
            order = (2, 0, 3, 1, 4) if self.batch_first else (2, 1, 3, 0, 4)
            return qkv.view(shape[0], shape[1], 3, heads, size).permute(order).unbind()

        inputs = {"query": query, "key": key, "value": value}
        widths = (self.embed_dim, self.kdim, self.vdim)
        for (name, x), width in zip(inputs.items(), widths, strict=True):
            if x.ndim not in (2, 3) or x.ndim != query.ndim or x.shape[-1] != width:
                expected = f"2 or 3 axes, as many as query, of which the last has size {width}"
                raise wrong_shape(self, name, x, expected)
        if is_self:
            projected = F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            packed, bias = self.in_proj_weight, self.in_proj_bias
            separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            matrices = packed.chunk(3) if self._qkv_same_embed_dim else separate
            biases = (None,) * 3 if bias is None else bias.chunk(3)
            projected = tuple(map(F.linear, inputs.values(), matrices, biases))

        axes = (0, 2, 1, 3) if self.batch_first or query.ndim == 2 else (1, 2, 0, 3)
        batched = (x if x.ndim == 3 else x[None] for x in projected)
        q, k, v = (x.unflatten(2, (heads, size)).permute(axes) for x in batched)
        if q.shape[0] != k.shape[0] or k.shape != v.shape:
            raise ValueError(
                f"MultiheadAttention: query, key and value have shapes {list(query.shape)}, "
                f"{list(key.shape)} and {list(value.shape)}; expected one batch size, and as many "
                "values as keys"
            )
        return q, k, v

    def _extend(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Appends the tokens of `add_bias_kv` and `add_zero_attn`."""
        if learned is not None:
            token = learned.to(x.dtype).view(1, self.num_heads, 1, self.head_dim)
            x = torch.cat((x, token.expand(x.shape[0], -1, -1, -1)), 2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _join_masks(
        self, padding: Tensor | None, pairs: Tensor | None, added: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """What is visible and what is added to the logits, each broadcast to [B, H, Nq, Nk]."""
        if padding is not None:
            padding = padding.view(padding.shape[0], 1, 1, padding.shape[1])
        if pairs is not None and pairs.ndim == 3:
            pairs = pairs.unflatten(0, (pairs.shape[0] // self.num_heads, self.num_heads))
        visible = bias = None
        for given in (padding, pairs):
            if given is None:
                continue
            x = F.pad(given, (0, added)) if added else given
            if x.dtype is torch.bool:
                visible = ~x if visible is None else visible & ~x
            else:
                bias = x if bias is None else bias + x
        return visible, bias


def adopt(module: Any) -> None:
    """Completes one of PyTorch's modules whose class has been changed to ours."""
    module._may_defer = True
    module.register_forward_pre_hook(_insist_on_being_called)


def _attend(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The heads and the weights."""
    (q, k, v), weights = qkv, None
    if need_weights:
        weights = attention_weights(q, k, mask=mask, bias=bias, causal=causal)
        weights = weights if weights.dtype is q.dtype else weights.to(q.dtype)
        # On few pairs, a second pass is quicker than the copies around this product.
        if dropout or not (weights.requires_grad or _are_few(weights)):
            weights = F.dropout(weights, dropout) if dropout else weights
            return weights @ v, weights
    out = attention_op(
        q=q, k=k, v=v, mask=mask, bias=bias, dropout=dropout, causal=causal, top_left=True
    )
    return out[0], weights


def _attend_in_pytorch(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = qkv
    if causal and (need_weights or mask is not None or bias is not None):
        earlier = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        mask, causal = earlier if mask is None else mask & earlier, False
    if mask is not None:
        bias = torch.where(mask, q.new_zeros(()) if bias is None else bias, -torch.inf)
    if not need_weights:
        bias = None if bias is None else bias.to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, causal), None
    logits = q * q.shape[3] ** -0.5 @ k.mT + (0 if bias is None else bias)
    is_empty = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    weights = F.dropout(weights.to(q.dtype), dropout)
    return weights @ v, weights


def _insist_on_being_called(module: nn.Module, arguments: Any) -> None:
    """In inference nn.TransformerEncoderLayer skips its attention module unless that has a hook."""


def _are_few(weights: Tensor) -> bool:
    return is_readable(weights) and weights.numel() <= _FEW_PAIRS


def _is_small_and_causal(mask: Tensor) -> bool:
    hidden = True if mask.dtype is torch.bool else -torch.inf
    return mask.ndim == 2 and not mask.requires_grad and is_small_triangle(mask, hidden, False)


def _is_causal(mask: Tensor) -> bool:
    """Whether the mask is constant along each diagonal, and hides just those above the main one."""
    if torch.compiler.is_compiling() or mask.requires_grad or mask.numel() == 0:
        return False
    hidden = True if mask.dtype is torch.bool else -torch.inf
    has_causal_edges = not mask[..., 0].any() and bool((mask[..., 0, 1:] == hidden).all())
    return has_causal_edges and torch.equal(mask[..., 1:, 1:], mask[..., :-1, :-1])


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    # A comparison with a shape of another rank would tie an exported graph to some batch sizes.
    shape = shapes[0 if mask.ndim == 2 else -1]
    fits = len(shape) == mask.ndim and shape == mask.shape
    if not fits or not (mask.dtype is torch.bool or mask.is_floating_point()):
        choices = " or ".join(str(list(x)) for x in shapes)
        raise refusal(
            "MultiheadAttention", name, mask, f"bool or floating point of shape {choices}"
        )
