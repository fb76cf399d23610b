"""The Attention Free Transformer: out[t] = sigmoid(q[t]) * sum_j softmax_j(k[j] + w(t, j)) v[j]."""

from torch import Tensor

from .checks import require_optional_tensors, require_tensors
from .operator import Operator

_aft = Operator("aft", lowered=("q", "k", "v"))
_conv = _aft.called("aft_conv")
_decode = Operator("aft_decode", lowered=("q", "k", "v"))


def aft(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    band: Tensor | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Mixes tokens as the Attention Free Transformer does, with no product of queries and keys.

    For each channel, over the keys j that token t sees:

        out[t] = sigmoid(q[t]) * sum_j softmax_j(k[j] + w(t, j)) * v[j]

    With `bias` this is AFT-full, with `band` AFT-local, and with neither AFT-simple. A weight of
    -inf hides a key, and a token that sees nothing gives 0.

    Args:
        q: The queries, `[B, T, C]`.
        k: The keys, `[B, T, C]`.
        v: The values, `[B, T, C]`.
        bias: The weights w(t, j), `[T, T]` or `[B, T, T]`.
        band: The weights of near keys, `[T or 1, 2s - 1]` or the same with a batch axis, where
            `band[t, m]` is `w(t, t + m - (s - 1))`. Keys outside the band have w = 0, and still
            count.
        causal: Whether to hide later tokens.
        key_mask: Booleans `[B, T]` that are False for padding.

    Returns:
        The output `[B, T, C]`.

    Examples:
        >>> q, k, v = torch.randn(3, 2, 10, 16)
        >>> ag.aft(q, k, v, band=torch.randn(10, 5), causal=True).shape
        torch.Size([2, 10, 16])
    """
    return _aft(q=q, k=k, v=v, bias=bias, band=band, causal=causal, key_mask=key_mask)[0]


def aft_conv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Computes AFT-conv on sequences or images.

    This is [`aft`][AttentionGrid.aft] with H heads. Each head has one key for a token, and a kernel
    that gives the weight w for each offset j - t.

    Args:
        q: The queries, `[B, T, C]`, or `[B, Y, X, C]` for images.
        k: The keys, `[B, T, H]` or `[B, Y, X, H]`, where H divides C.
        v: The values, with the shape of q.
        kernel: The weights, `[H, taps]` or `[H, taps along Y, taps along X]`, of odd sizes and
            centred on j = t. A causal kernel has any size and ends at j = t. Keys outside the
            kernel have w = 0.
        causal: Whether to hide later tokens. It is for sequences only.
        key_mask: Booleans `[B, T]` or `[B, Y, X]` that are False for padding.

    Returns:
        The output, with the shape of q.

    Examples:
        >>> q, v = torch.randn(2, 1, 8, 8, 16)
        >>> ag.aft_conv(q, torch.randn(1, 8, 8, 4), v, torch.randn(4, 3, 3)).shape
        torch.Size([1, 8, 8, 16])
    """
    require_tensors("aft_conv", q=q, kernel=kernel)
    if kernel.ndim != q.ndim - 1 or q.ndim not in (3, 4):
        raise ValueError(
            f"aft_conv: got q {list(q.shape)} and kernel {list(kernel.shape)}; "
            "expected [B, T, C] and [H, taps], or [B, Y, X, C] and [H, taps, taps]"
        )
    if q.ndim == 3:
        return _conv(q=q, k=k, v=v, kernel=kernel, causal=causal, key_mask=key_mask)[0]
    require_tensors("aft_conv", k=k, v=v)
    require_optional_tensors("aft_conv", key_mask=key_mask)
    image = q.shape[1:3]
    for name, x in (("k", k), ("v", v), ("key_mask", key_mask)):
        if x is not None and x.shape[1:3] != image:
            raise ValueError(
                f"aft_conv: {name} has shape {list(x.shape)}; expected the image {list(image)} of q"
            )
    q, k, v = (x.flatten(1, 2) for x in (q, k, v))
    key_mask = None if key_mask is None else key_mask.flatten(1, 2)
    options = {"causal": causal, "image_width": image[1]}
    return _conv(q=q, k=k, v=v, kernel=kernel, key_mask=key_mask, **options)[0].unflatten(1, image)


def aft_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    *,
    band: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Continues causal AFT-simple or AFT-local by T tokens, from a state of fixed size.

    A token takes O(s C) time at any position, where the band is 2s - 1 wide and s is 1 without one.
    There is no gradient.

    Args:
        q: The queries of the new tokens, `[B, T, C]`.
        k: Their keys, `[B, T, C]`.
        v: Their values, `[B, T, C]`.
        state: The state `[B, 2s + 3, C]` from the call before, or None at the start. It is not
            changed.
        band: The band's rows for the new tokens, as for [`aft`][AttentionGrid.aft].
        key_mask: Booleans `[B, T]` that are False for padding. Padding after a sequence's last
            token takes no place in the state.

    Returns:
        The output `[B, T, C]` and the next state.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 6, 16)
        >>> _, state = ag.aft_decode(q[:, :5], k[:, :5], v[:, :5])
        >>> out, state = ag.aft_decode(q[:, 5:], k[:, 5:], v[:, 5:], state)
        >>> torch.allclose(out, ag.aft(q, k, v, causal=True)[:, 5:], atol=1e-5)
        True
    """
    out, state = _decode(2, q=q, k=k, v=v, state=state, band=band, key_mask=key_mask)
    return out, state
