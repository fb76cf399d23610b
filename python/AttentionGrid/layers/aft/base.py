"""What AFT-simple, AFT-local and AFT-full share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...checks import check_count
from ...ops.aft import aft, aft_decode
from ..cache import AFTState, atomic
from ..checks import check_cache, check_tensor
from ..padding import trailing_padding
from .masks import recognise


def band_to_dense(band: Tensor, length: int) -> Tensor:
    """[T or 1, 2s - 1] as [T, T]."""
    taps = band.shape[1]
    tokens = torch.arange(length, device=band.device)
    columns = (tokens - tokens[:, None] + taps // 2 + 1).clamp(0, taps + 1)
    return pad(band, (1, 1)).expand(length, -1).gather(1, columns)


class AFTLayer(nn.Module):
    """The projections `query`, `key`, `value` and `output`, around the weights of a subclass.

    Args:
        d_model: the width C of a token.
        seq_len: the most tokens in a sequence, or None for any number.
        bias: whether `query`, `key` and `value` have a bias.
        causal: hides later tokens from each token, with no mask.
        batch_first: takes and returns [B, T, C] in place of [T, B, C]. Masks stay as they are.
    """

    def __init__(
        self, d_model: int, seq_len: int | None, bias: bool, causal: bool, batch_first: bool
    ) -> None:
        super().__init__()
        self.d_model = check_count(self, "d_model", d_model)
        self.seq_len = None if seq_len is None else check_count(self, "seq_len", seq_len)
        self.causal = causal
        self.batch_first = batch_first
        self.query = nn.Linear(d_model, d_model, bias)
        self.key = nn.Linear(d_model, d_model, bias)
        self.value = nn.Linear(d_model, d_model, bias)
        self.output = nn.Linear(d_model, d_model)

    def weights(self, length: int) -> tuple[Tensor | None, Tensor | None]:
        """The `bias` and the `band` of `aft` for the first `length` tokens."""
        return None, None

    def band_at(self, positions: Tensor) -> Tensor | None:
        """The `band` of `aft_decode` for tokens at these positions."""
        return None

    def forward(
        self,
        *,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        cache: AFTState | None = None,
    ) -> Tensor:
        """
        Args:
            query, key, value: [T, B, C].
            mask: boolean [T or 1, T, B or 1]; mask[i, j, b] says whether token i sees token j.
            cache: makes these tokens continue the ones that it has seen, and is updated in place.
                The layer or the mask must then be causal, and the mask covers the new tokens alone.
        """
        check_cache(self, cache, AFTState)
        self._check(query, key, value, mask)
        q, k, v = self.query(query), self.key(key), self.value(value)
        with atomic(cache):
            if self.batch_first:
                return self.output(self._mix(q, k, v, mask, cache))
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
            return self.output(self._mix(q, k, v, mask, cache).transpose(0, 1))

    def _mix(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: AFTState | None
    ) -> Tensor:
        batch, length, _ = q.shape
        causal, keys, needs_pairs = recognise(mask)
        causal = causal or self.causal
        if cache is not None:
            if needs_pairs or not (causal or length == 1):
                raise ValueError(
                    f"{type(self).__name__}: got a cache; expected causal=True or a causal mask, "
                    "which may also hide padding"
                )
            cache.check_room(batch, length)
            band = self.band_at(self._positions(cache, length, keys, q.device))
            out, state = aft_decode(q, k, v, cache.tensor, band=band, key_mask=keys)
            cache.append(state, length, keys)
            return out

        self._check_length(length)
        bias, band = self.weights(length)
        if mask is not None and needs_pairs:
            if bias is None:
                bias = q.new_zeros(()) if band is None else band_to_dense(band, length)
            bias, band = bias.where(mask.permute(2, 0, 1), -torch.inf), None
            bias = bias if len(bias) == batch else bias[0]
        return aft(q, k, v, bias=bias, band=band, causal=causal, key_mask=keys)

    def _positions(
        self, cache: AFTState, length: int, keys: Tensor | None, device: torch.device
    ) -> Tensor:
        """Those of the new tokens, within `seq_len`."""
        positions = cache.positions(length, device)
        if self.seq_len is None or len(cache) + length <= self.seq_len:
            return positions
        # Padding takes no position, so the sequences may still fit. This waits for the device.
        added = length if keys is None else length - trailing_padding(keys)
        self._check_length(int(torch.as_tensor(cache.next_position + added).max()))
        return positions.clamp(max=self.seq_len - 1)

    def _check_length(self, length: int) -> None:
        if self.seq_len is not None and length > self.seq_len:
            raise ValueError(
                f"{type(self).__name__}: got {length} tokens; "
                f"expected at most seq_len={self.seq_len}"
            )

    def _check(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        owner = type(self).__name__
        layout = "B, T" if self.batch_first else "T, B"
        for name, x in (("query", query), ("key", key), ("value", value)):
            check_tensor(self, name, x)
            if x.ndim != 3 or x.shape != (*query.shape[:2], self.d_model):
                raise ValueError(
                    f"{owner}: {name} has shape {list(x.shape)}; "
                    f"expected [{layout}, {self.d_model}], the same for query, key and value"
                )
        batch, length = query.shape[:2] if self.batch_first else query.shape[1::-1]
        if mask is not None and not (
            mask.dtype is torch.bool
            and mask.ndim == 3
            and (mask.shape[0] == 1 or mask.shape[0] == length)
            and mask.shape[1] == length
            and (mask.shape[2] == 1 or mask.shape[2] == batch)
        ):
            raise ValueError(
                f"{owner}: mask is {mask.dtype} of shape {list(mask.shape)}; "
                f"expected torch.bool of shape [{length} or 1, {length}, {batch} or 1]"
            )

    def extra_repr(self) -> str:
        return f"seq_len={self.seq_len}, causal={self.causal}, batch_first={self.batch_first}"
