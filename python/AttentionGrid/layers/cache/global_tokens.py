"""The cache of a window with global tokens, in which a step reads only the keys that it sees."""

import torch
from torch import Tensor

from .dense import KVCache


class GlobalCache(KVCache):
    """Beside all keys and values, knows the slots of the global ones, whose mark is "is_global"."""

    def append_local(self, k: Tensor, v: Tensor, window: int) -> dict[str, Tensor]:
        """Appends tokens that are not global, and returns the slots that they can see.

        The earlier global tokens come first and then the window, in "k", "v", "is_global", "mask".
        """
        count = k.shape[2]
        known = None if self._may_end_in_padding else self._derived
        is_global = k.new_zeros(len(k), 1, count, dtype=torch.bool)
        self._append({"k": k, "v": v, "is_global": is_global}, None)
        self._derived = slots = self._find_global_slots() if known is None else known

        first = max(len(self) - count - window, 0)
        near = torch.arange(first, len(self), device=k.device).expand(len(k), -1)
        slots = torch.cat([slots.where(slots < first, -1), near], 1)
        rows = torch.arange(len(k), device=k.device)[:, None]
        seen = {name: self[name][rows, :, slots].transpose(1, 2) for name in self._storage}
        return seen | {"mask": seen.get("mask", True) & (slots >= 0)[:, None]}

    def _find_global_slots(self) -> Tensor:
        """[B, G], with -1 where a sequence has fewer.

        This waits for the device, once after each piece that had a mask or global tokens.
        """
        flags = self["is_global"][:, 0]
        slots = torch.arange(len(self), device=flags.device).where(flags, -1)
        return slots.topk(int(flags.sum(1).max())).values.flip(1)
