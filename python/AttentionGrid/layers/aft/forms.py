"""AFT-simple, AFT-local and AFT-full. See `AFTLayer` for the arguments that they share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...checks import check_count
from .base import AFTLayer


class FactorisedBias(nn.Module):
    """w(t, j) = u[t] . v[j]."""

    def __init__(self, seq_len: int, rank: int) -> None:
        super().__init__()
        self.u = nn.Parameter(0.1 * torch.randn(seq_len, rank))
        self.v = nn.Parameter(0.1 * torch.randn(seq_len, rank))

    def forward(self) -> tuple[Tensor, Tensor]:
        """u and v, which are read through this call so that hooks and pruning apply."""
        return self.u, self.v

    def dense(self, length: int) -> Tensor:
        u, v = self()
        return u[:length] @ v[:length].T

    def band(self, length: int, window: int) -> Tensor:
        """Multiplies each `window` queries with the keys around them, and shears the products."""
        taps = 2 * window - 1
        spare = window - length % window
        u, v = self()
        u = pad(u[:length], (0, 0, 0, spare)).unflatten(0, (-1, window))
        v = pad(v[:length], (0, 0, window - 1, spare + window - 1))
        products = u @ v.unfold(0, window + taps - 1, window)
        sheared = pad(products.flatten(1), (0, window)).unflatten(1, (window, window + taps))
        return sheared.flatten(0, 1)[:length, :taps]

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For queries [...] and their keys [..., n]."""
        u, v = self()
        return (v[keys] @ u[queries][..., None])[..., 0]


def _recent(positions: Tensor, window: int) -> Tensor:
    """The last `window` keys up to each position. Those before the start are never used."""
    return (positions[..., None] + torch.arange(1 - window, 1, device=positions.device)).clamp(0)


class AFTSimple(AFTLayer):
    """No position weights: O(T C) time, for any length."""

    _has_positions = False

    def __init__(
        self, d_model: int, bias: bool = True, *, causal: bool = False, batch_first: bool = False
    ) -> None:
        super().__init__(d_model, None, bias, causal, batch_first)


class AFTLocal(AFTLayer):
    """Learned weights for |t - j| < s, and 0 for farther keys, which still count: O(T s C) time.

    The weights are `band` [seq_len, 2s - 1]. `load_state_dict` also takes a checkpoint of labml's
    AFTLocal, which has the whole matrix.

    Args:
        seq_len: None shares one row of the band among all positions, for any length.
        local_window_size: s.
        bias_rank: makes the weights products of two vectors of this size, `factors.u` and `.v`.
    """

    def __init__(
        self,
        d_model: int,
        seq_len: int | None,
        local_window_size: int,
        bias: bool = True,
        *,
        causal: bool = False,
        batch_first: bool = False,
        bias_rank: int | None = None,
    ) -> None:
        super().__init__(d_model, seq_len, bias, causal, batch_first)
        self.local_window_size = check_count(self, "local_window_size", local_window_size)
        self.factors: FactorisedBias | None = None
        if bias_rank is None:
            self.band = nn.Parameter(torch.zeros(seq_len or 1, 2 * local_window_size - 1))
        elif seq_len is None:
            raise ValueError("AFTLocal: got bias_rank with seq_len=None; expected a seq_len for it")
        else:
            self.factors = FactorisedBias(seq_len, check_count(self, "bias_rank", bias_rank))

    @staticmethod
    def create_local_mask(seq_len: int, local_window_size: int) -> Tensor:
        """Boolean [seq_len, seq_len], True where |t - j| < local_window_size."""
        tokens = torch.arange(seq_len)
        return (tokens[:, None] - tokens).abs() < local_window_size

    def weights(self, length: int) -> tuple[Tensor | None, Tensor | None]:
        if self.factors is not None:
            return None, self.factors.band(length, self.local_window_size)
        whole = self.seq_len is None or length == self.seq_len
        return None, self.band if whole else self.band[:length]

    def band_at(self, positions: Tensor) -> Tensor | None:
        window = self.local_window_size
        if self.factors is not None:
            return pad(self.factors.pairs(positions, _recent(positions, window)), (0, window - 1))
        return self.band if self.seq_len is None else self.band[positions]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "pos_bias" in state and self.seq_len is not None and self.factors is None:
            matrix, local = state.pop(prefix + "pos_bias"), state.pop(prefix + "local_mask", None)
            window = self.local_window_size
            expected = self.create_local_mask(self.seq_len, window).to(matrix.device)
            if matrix.shape != expected.shape or not (local is None or expected.equal(local != 0)):
                errors: list[str] = rest[-1]
                errors.append(
                    f"AFTLocal: {prefix}pos_bias {list(matrix.shape)} and its local_mask are "
                    f"another layer's; expected seq_len={self.seq_len}, local_window_size={window}"
                )
                return
            diagonals = pad(matrix, (window - 1, window - 1)).unfold(1, 2 * window - 1, 1)
            state[prefix + "band"] = diagonals.diagonal().T.contiguous()
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"local_window_size={self.local_window_size}, {super().extra_repr()}"


class AFTFull(AFTLayer):
    """A learned weight for every pair, `pos_bias` [seq_len, seq_len]: O(T T C) time.

    Args:
        bias_rank: makes the weights products of two vectors of this size, `factors.u` and `.v`.
    """

    seq_len: int

    def __init__(
        self,
        d_model: int,
        seq_len: int,
        bias: bool = True,
        *,
        causal: bool = False,
        batch_first: bool = False,
        bias_rank: int | None = None,
    ) -> None:
        super().__init__(d_model, check_count(self, "seq_len", seq_len), bias, causal, batch_first)
        self.factors: FactorisedBias | None = None
        if bias_rank is None:
            self.pos_bias = nn.Parameter(torch.zeros(seq_len, seq_len))
        else:
            self.factors = FactorisedBias(seq_len, check_count(self, "bias_rank", bias_rank))

    def weights(self, length: int) -> tuple[Tensor | None, Tensor | None]:
        if self.factors is not None:
            return self.factors.dense(length), None
        return self.pos_bias if length == self.seq_len else self.pos_bias[:length, :length], None

    def band_at(self, positions: Tensor) -> Tensor | None:
        """As AFT-local with a window of the whole sequence."""
        keys = _recent(positions, self.seq_len)
        if self.factors is None:
            past = self.pos_bias[positions[..., None], keys]
        else:
            u, v = self.factors()
            past = (u[positions] @ v.T).gather(-1, keys)
        return pad(past, (0, self.seq_len - 1))
