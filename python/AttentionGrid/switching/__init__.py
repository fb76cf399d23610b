"""Sends the attention of an existing model, or of the whole process, to our kernels.

Importing this package registers "AttentionGrid" with `torch.nn.attention`.
"""

from .model import swap_attention
from .process import disable, enable

__all__ = ["disable", "enable", "swap_attention"]
