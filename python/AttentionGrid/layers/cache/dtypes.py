"""The `kv_dtype` of a cache."""

from typing import Any

import torch

from ...checks import name_of


def check_kv_dtype(owner: object, kv_dtype: object) -> torch.dtype | None:
    """It must be torch.int8, or None for the dtype in which keys and values come."""
    if kv_dtype is None or kv_dtype is torch.int8:
        return kv_dtype  # type: ignore[return-value]
    raise ValueError(f"{name_of(owner)}: kv_dtype is {kv_dtype!r}; expected torch.int8 or None")


def kv_dtype_keyword(kv_dtype: torch.dtype | None) -> dict[str, Any]:
    """For a `new_cache` that need not know the keyword unless it is used."""
    return {} if kv_dtype is None else {"kv_dtype": kv_dtype}
