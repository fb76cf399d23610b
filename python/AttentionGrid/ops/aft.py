"""The Attention Free Transformer: out[t] = sigmoid(q[t]) * sum_j softmax_j(k[j] + w(t, j)) v[j]."""

from typing import ClassVar

from torch import Tensor

from .checks import in_own_words, require_optional_tensors, require_tensors
from .operator import Operator
from .tensors import Items, accumulator_dtype, autocast_all, cast, empty_like


class Aft(Operator):
    name = "aft"
    required = ("q", "k", "v")
    optional = ("bias", "band", "kernel", "key_mask")
    options = ("bool causal", "SymInt image_width")
    results = ("out",)
    residuals = ("stats",)
    batch_ranks: ClassVar = dict.fromkeys((*required, "bias", "band"), 3) | {"key_mask": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, _, _, bias, band, kernel, *_ = tensors
        if count == 1:
            return (empty_like(q),)
        uniform = bias is None and band is None and kernel is None and not options[0]
        shape = (q.shape[0], 2, 1 if uniform else q.shape[1], q.shape[2])
        return empty_like(q), q.new_empty(shape, dtype=accumulator_dtype(q.dtype))


class AftDecode(Operator):
    name = "aft_decode"
    required = ("q", "k", "v")
    optional = ("state", "band", "key_mask")
    results = ("out",)
    residuals = ("next_state",)
    batch_ranks: ClassVar = dict.fromkeys((*required, "state", "band"), 3) | {"key_mask": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, band = tensors[0], tensors[4]
        taps = 1 if band is None else band.shape[-1]
        shape = (q.shape[0], taps + 4, q.shape[2])
        return empty_like(q), q.new_empty(shape, dtype=accumulator_dtype(q.dtype))


_aft = Aft()
_aft_decode = AftDecode()


def _with_dtypes(op: str, q: Tensor, k: Tensor, v: Tensor, *weights: Tensor | None) -> Items:
    require_tensors(op, q=q)
    q, k, v = autocast_all(q, k, v)
    return q, k, v, *(cast(w, accumulator_dtype(q.dtype)) for w in weights)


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
    return _aft((*_with_dtypes("aft", q, k, v, bias, band, None), key_mask), (causal, 0))[0]


@in_own_words()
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
    require_optional_tensors("aft_conv", kernel=kernel)
    q, k, v, kernel = _with_dtypes("aft_conv", q, k, v, kernel)
    if not isinstance(kernel, Tensor) or kernel.ndim != q.ndim - 1 or q.ndim not in (3, 4):
        got = list(kernel.shape) if isinstance(kernel, Tensor) else kernel
        raise ValueError(
            f"aft_conv: got q {list(q.shape)} and kernel {got}; "
            "expected [B, T, C] and [H, taps], or [B, Y, X, C] and [H, taps, taps]"
        )
    if q.ndim == 3:
        return _aft((q, k, v, None, None, kernel, key_mask), (causal, 0))[0]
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
    return _aft((q, k, v, None, None, kernel, key_mask), (causal, image[1]))[0].unflatten(1, image)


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
    q, k, v, band = _with_dtypes("aft_decode", q, k, v, band)
    out, state = _aft_decode((q, k, v, state, band, key_mask), (), 2)
    return out, state
