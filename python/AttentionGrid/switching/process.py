"""`enable` and `disable`: our kernels in PyTorch's dispatcher, for the whole process."""

from functools import partial
from threading import Lock
from typing import Any, Self

import torch
from torch.nn import attention as registry

from ..ops import internals
from . import varlen
from .routing import route

NAME = "AttentionGrid"
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# PyTorch's caches on disk would otherwise hand a graph with our operators to any other process.
_CACHE_TAG = f"+{NAME}"

_lock = Lock()
_library: Any = None


class Enabled:
    """What `enable` returns. Leaving it as a context manager restores the state before the call."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()

    def remove(self) -> None:
        """For `torch.nn.attention.restore_flash_attention_impl`."""
        if not self._was_enabled:
            _unregister()


def enable() -> Enabled:
    """Sends the whole process's `F.scaled_dot_product_attention` to our kernels.

    It takes the calls of every thread, wherever our kernels are known to be faster, until
    [`disable`][AttentionGrid.disable] is called. It also makes
    `torch.nn.attention.varlen.varlen_attn` work on the CPU.

    Returns:
        A context manager. Leaving it restores the state before the call.

    Examples:
        >>> q = torch.randn(1, 2, 64, 16)
        >>> with ag.enable(), ag.report() as r:
        ...     out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        >>> r.calls["attention"]
        1
    """
    global _library
    with _lock:
        was_enabled = is_enabled()
        if not was_enabled:
            _library = torch.library.Library("aten", "IMPL")
            # Above the choice among PyTorch's kernels, whose flash one has no dropout and no
            # gradient of a bias. Inference mode skips the first key.
            for key in ("AutogradCPU", "CPU"):
                _library.impl(_SDPA, partial(route, internals.composite_kernel(_SDPA)), key)
            for name, kernel in varlen.KERNELS.items():
                _library.impl(name, kernel, "CPU")
            internals.forget_kernels(_SDPA)
            torch.compiler.config.cache_key_tag += _CACHE_TAG
    return Enabled(was_enabled)


def disable() -> None:
    """Undoes [`enable`][AttentionGrid.enable].

    Models that `swap_attention` has switched stay on our kernels.

    Examples:
        >>> q = torch.randn(1, 2, 64, 16)
        >>> _ = ag.enable()
        >>> ag.disable()
        >>> with ag.report() as r:
        ...     out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        >>> r.calls["attention"]
        0
    """
    if registry.current_flash_attention_impl() == NAME:
        registry.restore_flash_attention_impl()
    _unregister()


def is_enabled() -> bool:
    return _library is not None


def _unregister() -> None:
    global _library
    with _lock:
        if is_enabled():
            internals.destroy(_library)
            internals.forget_kernels(_SDPA)
            _library, config = None, torch.compiler.config
            config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


registry.register_flash_attention_impl(NAME, register_fn=enable)
