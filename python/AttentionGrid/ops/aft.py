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
    """AFT-full with `bias`, AFT-local with `band`, and AFT-simple with neither.

    Args:
        q, k, v: [B, T, C].
        bias: w(t, j), [T, T] or [B, T, T]. -inf hides a key.
        band: [T or 1, 2s - 1], or one for each sequence, with band[t, m] = w(t, t + m - (s - 1)).
            Keys outside it have w = 0, and still count.
        causal: hides later tokens from each token.
        key_mask: boolean [B, T], False for padding.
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
    """AFT-conv: each of H heads has one key for a token, and a kernel of w over the offset j - t.

    Args:
        q, v: [B, T, C], or [B, Y, X, C] for images.
        k: [B, T, H] or [B, Y, X, H], where H divides C.
        kernel: [H, taps] or [H, taps along Y, taps along X], of odd sizes, centred on j = t.
            A causal kernel has any size and ends at j = t. Keys outside it have w = 0.
        causal: hides later tokens from each token; for sequences only.
        key_mask: boolean [B, T] or [B, Y, X], False for padding.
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
    """Continues causal AFT-simple or AFT-local by T tokens: (out, the next state). No gradient.

    A token takes O(s C) time at any position.

    Args:
        q, k, v: [B, T, C] of the new tokens.
        state: [B, 2s + 3, C] from the call before, which is left as it is; None at the start.
        band: the band's rows for the new tokens, as for `aft`.
        key_mask: boolean [B, T], False for padding. Padding after a sequence's last token takes no
            place in the state.
    """
    out, state = _decode(2, q=q, k=k, v=v, state=state, band=band, key_mask=key_mask)
    return out, state
