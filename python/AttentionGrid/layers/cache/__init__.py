"""What layers remember between the steps of decoding."""

from .aft import AFTState
from .dense import KVCache
from .dtypes import check_kv_dtype, kv_dtype_keyword
from .global_tokens import GlobalCache
from .linear import LinearState
from .paged import PAGE_SIZE, JoinableCache, PagedKVCache
from .pooled import PooledCache
from .protocol import AttendingCache, Cache, atomic

__all__ = [
    "PAGE_SIZE",
    "AFTState",
    "AttendingCache",
    "Cache",
    "GlobalCache",
    "JoinableCache",
    "KVCache",
    "LinearState",
    "PagedKVCache",
    "PooledCache",
    "atomic",
    "check_kv_dtype",
    "kv_dtype_keyword",
]
