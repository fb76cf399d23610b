"""NATTEN's `na1d`, `na2d` and `na3d`, on this library's kernels. They need no NATTEN."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import patterns
from ..ops.attention import attention
from ..ops.checks import require_optional_tensors, require_tensors
from ..ops.merge import merge_attention

__all__ = ["na1d", "na2d", "na3d"]

# These tune NATTEN's own kernels, so only their defaults are taken.
_TUNING: dict[str, bool | None] = {
    "backward_use_pt_reduction": False,
    "run_persistent_kernel": True,
    "torch_compile": False,
}
_TUNING |= dict.fromkeys(
    (
        *("attention_kwargs", "backend", "kernel_schedule", "q_tile_shape", "kv_tile_shape"),
        *("backward_q_tile_shape", "backward_kv_tile_shape", "backward_kv_splits"),
    ),
    None,
)


def na1d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    *,
    return_lse: bool = False,
    **tuning: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes neighbourhood attention along a sequence.

    Args:
        query: The queries, `[B, N, H, D]`.
        key: The keys, `[B, N, Hkv, D]`, where Hkv divides H.
        value: The values, `[B, N, Hkv, Dv]`.
        kernel_size: The size of the window.
        stride: As in [`na2d`][AttentionGrid.integrations.natten.na2d].
        dilation: As in `na2d`.
        is_causal: As in `na2d`.
        scale: As in `na2d`.
        additional_keys: As in `na2d`.
        additional_values: As in `na2d`.
        return_lse: As in `na2d`.
        **tuning: As in `na2d`.

    Returns:
        The output `[B, N, H, Dv]`. With `return_lse`, a tuple of the output and the log-sum-exp
        `[B, N, H]`.

    Examples:
        >>> from AttentionGrid.integrations.natten import na1d
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> na1d(q, k, v, kernel_size=3).shape
        torch.Size([1, 10, 2, 8])
    """
    window = kernel_size, stride, dilation, is_causal
    additional = additional_keys, additional_values
    return _attend(1, (query, key, value), window, additional, scale, return_lse, tuning)


def na2d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    *,
    return_lse: bool = False,
    **tuning: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes neighbourhood attention on a grid of two axes, such as an image.

    [`patterns.neighborhood`][AttentionGrid.patterns.neighborhood] says which keys a query sees.

    Args:
        query: The queries, `[B, Y, X, H, D]`.
        key: The keys, `[B, Y, X, Hkv, D]`, where Hkv divides H.
        value: The values, `[B, Y, X, Hkv, Dv]`.
        kernel_size: The size of the window: one number, or one for each axis, as for the next three
            options.
        stride: How many consecutive queries share a window.
        dilation: The step between the keys of a window.
        is_causal: Whether a query sees only the keys up to its own place on the axis.
        scale: The factor of the scores. None means `D ** -0.5`.
        additional_keys: Further keys `[B, M, Hkv, D]`, which every query sees.
        additional_values: Their values, `[B, M, Hkv, Dv]`.
        return_lse: Whether to return the log-sum-exp too.
        **tuning: NATTEN's options for its own kernels, such as `backend` and `q_tile_shape`. Any
            value but the default raises `NotImplementedError`.

    Returns:
        The output `[B, Y, X, H, Dv]`. With `return_lse`, a tuple of the output and the log-sum-exp
        `[B, Y, X, H]`.

    Examples:
        >>> from AttentionGrid.integrations.natten import na2d
        >>> q, k, v = torch.randn(3, 1, 6, 6, 2, 8)
        >>> na2d(q, k, v, kernel_size=3).shape
        torch.Size([1, 6, 6, 2, 8])
    """
    window = kernel_size, stride, dilation, is_causal
    additional = additional_keys, additional_values
    return _attend(2, (query, key, value), window, additional, scale, return_lse, tuning)


def na3d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    *,
    return_lse: bool = False,
    **tuning: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes neighbourhood attention on a grid of three axes, such as a video.

    Args:
        query: The queries, `[B, T, Y, X, H, D]`.
        key: The keys, `[B, T, Y, X, Hkv, D]`, where Hkv divides H.
        value: The values, `[B, T, Y, X, Hkv, Dv]`.
        kernel_size: The size of the window: one number, or one for each axis, as for the next three
            options.
        stride: As in [`na2d`][AttentionGrid.integrations.natten.na2d].
        dilation: As in `na2d`.
        is_causal: As in `na2d`.
        scale: As in `na2d`.
        additional_keys: As in `na2d`.
        additional_values: As in `na2d`.
        return_lse: As in `na2d`.
        **tuning: As in `na2d`.

    Returns:
        The output `[B, T, Y, X, H, Dv]`. With `return_lse`, a tuple of the output and the
        log-sum-exp `[B, T, Y, X, H]`.

    Examples:
        >>> from AttentionGrid.integrations.natten import na3d
        >>> q, k, v = torch.randn(3, 1, 4, 4, 4, 2, 8)
        >>> na3d(q, k, v, kernel_size=3).shape
        torch.Size([1, 4, 4, 4, 2, 8])
    """
    window = kernel_size, stride, dilation, is_causal
    additional = additional_keys, additional_values
    return _attend(3, (query, key, value), window, additional, scale, return_lse, tuning)


def _refuse_tuning(name: str, options: dict[str, Any]) -> None:
    for option, value in options.items():
        if option not in _TUNING:
            raise TypeError(f"{name}() got an unexpected keyword argument {option!r}")
        if value != _TUNING[option]:
            raise NotImplementedError(
                f"{name}: {option} tunes NATTEN's own kernels and must be {_TUNING[option]}, "
                f"got {value!r}"
            )


def _heads_first(name: str, argument: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.ndim != len(shape) + 3 or x.shape[1:-2] != shape:
        raise ValueError(
            f"{name}: {argument} must have shape [B, {', '.join(map(str, shape))}, H, D], "
            f"got {list(x.shape)}"
        )
    return x.flatten(1, -3).transpose(1, 2)


def _attend(
    axes: int,
    inputs: tuple[Tensor, Tensor, Tensor],
    window: tuple[Any, Any, Any, Any],
    additional: tuple[Tensor | None, Tensor | None],
    scale: float | None,
    return_lse: bool,
    tuning: dict[str, Any],
) -> Tensor | tuple[Tensor, Tensor]:
    name, query = f"na{axes}d", inputs[0]
    kernel_size, stride, dilation, is_causal = window
    additional_keys, additional_values = additional
    _refuse_tuning(name, tuning)
    tensors = dict(zip(("query", "key", "value"), inputs, strict=True))
    more = {"additional_keys": additional_keys, "additional_values": additional_values}
    require_tensors(name, **tensors)
    require_optional_tensors(name, **more)
    if query.ndim != axes + 3:
        raise ValueError(f"{name}: query must have {axes + 3} axes, got {list(query.shape)}")
    shape = query.shape[1:-2]
    q, k, v = (_heads_first(name, argument, x, shape) for argument, x in tensors.items())
    causal = False if is_causal is None else is_causal
    near = patterns.neighborhood(
        shape, kernel_size, stride=stride, dilation=dilation, causal=causal
    )
    out, lse = attention(q, k, v, near, scale=scale, return_lse=True)
    if additional_keys is not None and additional_values is not None:
        length = additional_keys.shape[1:2]
        k = _heads_first(name, "additional_keys", additional_keys, length)
        v = _heads_first(name, "additional_values", additional_values, length)
        other_out, other_lse = attention(q, k, v, scale=scale, return_lse=True)
        out, lse = merge_attention([out, other_out], [lse, other_lse])
    elif additional_keys is not None or additional_values is not None:
        raise ValueError(f"{name}: additional_keys and additional_values must come together")
    out, lse = (x.transpose(1, 2).unflatten(1, shape).contiguous() for x in (out, lse))
    return (out, lse) if return_lse else out
