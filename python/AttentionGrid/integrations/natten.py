"""NATTEN's `na1d`, `na2d` and `na3d`, on [B, *shape, H, D]. They need no NATTEN.

Example:
    >>> from AttentionGrid.integrations.natten import na2d
    >>> na2d(q, k, v, kernel_size=7, dilation=2)
"""

from collections.abc import Callable, Sequence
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


def _on_axes(axes: int) -> Callable[..., Any]:
    name = f"na{axes}d"

    def function(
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
        """Attention under `patterns.neighborhood`, on tensors [B, *shape, H, D].

        Every query also sees `additional_keys` and `additional_values` [B, M, H, D], if given.
        With `return_lse` the result is the output and the log-sum-exp [B, *shape, H].
        """
        _refuse_tuning(name, tuning)
        tensors = {"query": query, "key": key, "value": value}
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

    function.__name__ = function.__qualname__ = name
    return function


na1d, na2d, na3d = _on_axes(1), _on_axes(2), _on_axes(3)
