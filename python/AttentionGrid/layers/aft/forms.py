"""AFT-simple, AFT-local and AFT-full."""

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
    """The Attention Free Transformer without position weights, for sequences of any length.

    It takes O(T C) time, and a cached step O(C). The projections are `query`, `key`, `value` and
    `output`.

    Args:
        d_model: The width `C` of a token.
        bias: Whether `query`, `key` and `value` have a bias.
        causal: Whether each token sees only itself and earlier tokens.
        batch_first: Whether tokens come and go as `[B, T, C]` in place of `[T, B, C]`. The mask
            keeps its layout.

    Examples:
        >>> x = torch.randn(5, 2, 16)
        >>> ag.AFTSimple(16)(query=x, key=x, value=x).shape
        torch.Size([5, 2, 16])
    """

    _has_positions = False

    def __init__(
        self, d_model: int, bias: bool = True, *, causal: bool = False, batch_first: bool = False
    ) -> None:
        super().__init__(d_model, None, bias, causal, batch_first)


class AFTLocal(AFTLayer):
    """The Attention Free Transformer with learned position weights for near tokens.

    A pair with `|t - j| < s` has a learned weight. Farther keys have the weight 0, and still count.
    It takes O(T s C) time, and a cached step O(s C).

    The projections are `query`, `key`, `value` and `output`, and the weights are `band`,
    `[seq_len, 2s - 1]`. The constructor and the call are those of labml's layer, and
    `load_state_dict` also takes its checkpoints, which hold the whole matrix.

    Args:
        d_model: The width `C` of a token.
        seq_len: The most tokens in a sequence. With None, all positions share one row of the band,
            and a sequence may have any length.
        local_window_size: The reach `s` of the learned weights.
        bias: Whether `query`, `key` and `value` have a bias.
        causal: Whether each token sees only itself and earlier tokens.
        batch_first: Whether tokens come and go as `[B, T, C]` in place of `[T, B, C]`. The mask
            keeps its layout.
        bias_rank: If given, the weight of a pair is the product of two learned vectors of this
            size, which are rows of `factors.u` and `factors.v`.

    Examples:
        >>> layer, x = ag.AFTLocal(16, seq_len=32, local_window_size=4), torch.randn(5, 2, 16)
        >>> layer(query=x, key=x, value=x).shape
        torch.Size([5, 2, 16])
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
        """Makes the mask of the pairs that have a learned weight, as labml's layer does.

        Args:
            seq_len: The number of tokens.
            local_window_size: The reach of the learned weights.

        Returns:
            Booleans `[seq_len, seq_len]`, True where `|t - j| < local_window_size`.
        """
        tokens = torch.arange(seq_len)
        return (tokens[:, None] - tokens).abs() < local_window_size

    def weights(self, length: int) -> tuple[Tensor | None, Tensor | None]:
        if self.factors is not None:
            return None, self.factors.band(length, self.local_window_size)
        whole = self.seq_len is None or length == self.seq_len
        return None, self.band if whole else self.band[:length]

    def _band_at(self, positions: Tensor) -> Tensor | None:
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
    """The Attention Free Transformer with a learned position weight for every pair.

    It takes O(T² C) time. The cache has room for `seq_len` tokens from the start, so a step takes
    O(`seq_len` C) time at any position. The projections are `query`, `key`, `value` and `output`,
    and the weights are `pos_bias`, `[seq_len, seq_len]`.

    Args:
        d_model: The width `C` of a token.
        seq_len: The most tokens in a sequence.
        bias: Whether `query`, `key` and `value` have a bias.
        causal: Whether each token sees only itself and earlier tokens.
        batch_first: Whether tokens come and go as `[B, T, C]` in place of `[T, B, C]`. The mask
            keeps its layout.
        bias_rank: If given, the weight of a pair is the product of two learned vectors of this
            size, which are rows of `factors.u` and `factors.v`.

    Examples:
        >>> x = torch.randn(5, 2, 16)
        >>> ag.AFTFull(16, seq_len=32)(query=x, key=x, value=x).shape
        torch.Size([5, 2, 16])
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

    def _band_at(self, positions: Tensor) -> Tensor | None:
        """As AFT-local with a window of the whole sequence."""
        keys = _recent(positions, self.seq_len)
        if self.factors is None:
            past = self.pos_bias[positions[..., None], keys]
        else:
            u, v = self.factors()
            past = (u[positions] @ v.T).gather(-1, keys)
        return pad(past, (0, self.seq_len - 1))
