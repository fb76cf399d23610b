"""When a module's weights may be used in place of a call to it."""

from torch import Tensor, nn
from torch.nn.modules import module as registry


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has forward or backward hooks of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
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
    for x in module._parameters.values():
        if x is not None and type(x) not in (nn.Parameter, Tensor):
            return False
    return not (
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )
