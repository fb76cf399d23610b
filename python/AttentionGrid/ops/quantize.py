"""Keys and values in int8."""

from torch import Tensor

from .operator import Operator

_quantize, _dequantize = Operator("quantize_kv"), Operator("dequantize_kv")


def quantize_kv(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds keys and values to int8 rows, which attention reads without converting them first.

    [`attention`][AttentionGrid.attention] and [`paged_attention`][AttentionGrid.paged_attention]
    take such rows when no gradient is needed. A row holds its own scale, so rows can be sliced,
    joined and reordered along the first three axes. A row with an infinity or a NaN stands for NaN
    throughout.

    Args:
        k: The keys, `[B, Hkv, N, D]`, where D is a multiple of 8.
        v: The values, `[B, Hkv, N, Dv]`, where Dv is a multiple of 8.

    Returns:
        The int8 keys `[B, Hkv, N, D + D / 8 + 4]` and values `[B, Hkv, N, Dv + 4]`. They have no
        gradient.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 2, 10, 64)
        >>> k8, v8 = ag.quantize_kv(k, v)
        >>> k8.shape[-1], v8.shape[-1], ag.attention(q, k8, v8).shape[-1]
        (76, 68, 64)
    """
    k, v = _quantize(2, k=k, v=v)
    return k, v


def dequantize_kv(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and values that int8 rows stand for.

    Args:
        k: Keys from [`quantize_kv`][AttentionGrid.quantize_kv], `[B, Hkv, N, D + D / 8 + 4]`.
        v: Values from it, `[B, Hkv, N, Dv + 4]`.

    Returns:
        The keys `[B, Hkv, N, D]` and the values `[B, Hkv, N, Dv]` in float32.

    Examples:
        >>> k, v = torch.randn(2, 1, 2, 10, 64)
        >>> rounded_k, rounded_v = ag.dequantize_kv(*ag.quantize_kv(k, v))
        >>> torch.allclose(rounded_k, k, atol=0.1)
        True
    """
    k, v = _dequantize(2, k=k, v=v)
    return k, v
