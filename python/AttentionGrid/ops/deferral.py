"""When a model or process that was switched to our kernels keeps PyTorch's, whatever the shapes."""

import torch

from . import internals
from .tensors import FLOATS

_ON_AMX = internals.amx_dtypes()  # Our kernels do not use these units.


def reason_to_defer(x: torch.Tensor) -> str | None:
    """Why PyTorch should compute attention on the device and in the dtype of `x`, if it should."""
    if not x.is_cpu:
        if x.is_cuda:
            return "our CUDA kernels have not been measured against PyTorch's"
        return f"we have no kernels for the {x.device.type} device"
    dtype = x.dtype
    if dtype not in FLOATS:
        return f"we have no kernels for {dtype}"
    if _ON_AMX:
        if dtype is not torch.float64 and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        if dtype in _ON_AMX:
            return f"PyTorch runs {dtype} on this processor's AMX units"
    if internals.has_chosen_sdpa_kernel():
        return "sdpa_kernel chose a back end"
    if internals.is_exporting():
        return "an exported model must run without this library"
    return None
