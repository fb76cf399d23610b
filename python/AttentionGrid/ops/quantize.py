"""Keys and values in int8."""

from torch import Tensor

from .operator import Operator

_quantize, _dequantize = Operator("quantize_kv"), Operator("dequantize_kv")


def quantize_kv(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds keys and values to int8 rows, which `attention` and `paged_attention` read in place.

    A row holds its own scale, so rows can be sliced, joined and reordered along the first three
    axes. One with an infinity or a NaN stands for NaN throughout. There is no gradient.

    Args:
        k: [B, Hkv, N, D], where D is a multiple of 8.
        v: [B, Hkv, N, Dv], likewise.

    Returns:
        int8 tensors [B, Hkv, N, D + D / 8 + 4] and [B, Hkv, N, Dv + 4].
    """
    k, v = _quantize(2, k=k, v=v)
    return k, v


def dequantize_kv(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 keys and values that the results of `quantize_kv` stand for."""
    k, v = _dequantize(2, k=k, v=v)
    return k, v
