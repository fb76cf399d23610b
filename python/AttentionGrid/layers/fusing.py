"""When a module's weights may be used in place of a call to it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..ops.internals import is_observed

Weights = tuple[Tensor, Any]
"""The weight of an `nn.Linear`, and its bias or None."""

_LINEAR = (nn.Linear, NonDynamicallyQuantizableLinear)
_ORDINARY = (nn.Parameter, Tensor, type(None))


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has forward or backward hooks of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _has_global_hooks() -> bool:
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call to `module` is `kind.forward` on ordinary tensors, and nothing else.

    Only then may it be fused, cut into chunks or computed again. Hooks, parametrisations, wrappers
    and quantised weights all need the module to be called, once and on its whole input.
    """
    own = type(module)
    if own.forward is not kind.forward or own.__call__ is not nn.Module.__call__:
        return False
    if "forward" in module.__dict__ or "parametrizations" in module._modules or has_hooks(module):
        return False
    return (
        all(type(x) in _ORDINARY for x in module._parameters.values()) and not _has_global_hooks()
    )


def plain_weights(owner: nn.Module, names: tuple[str, ...]) -> list[Weights] | None:
    """Those of the linear submodules with these names, or None if they must be called.

    A small call is bound by Python and by the views that each `nn.Linear` makes, so this is the
    quickest form of `is_plain`. A parametrisation changes the module's class.
    """
    if is_observed() or _has_global_hooks():
        return None
    modules, found = owner._modules, []
    for name in names:
        module: Any = modules.get(name)
        if type(module) not in _LINEAR or has_hooks(module) or "forward" in module.__dict__:
            return None
        parameters = module._parameters
        weight, bias = parameters.get("weight", ...), parameters.get("bias", ...)
        if type(weight) not in _ORDINARY or type(bias) not in _ORDINARY:
            return None
        found.append((weight, bias))
    return found
