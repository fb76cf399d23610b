"""What AFT-simple, AFT-local and AFT-full share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ...checks import check_count
from ...ops.aft import aft, aft_decode
from ..cache import AFTState, atomic
from ..checks import check_cache, check_tensor, check_tokens, refusal, wrong_shape
from ..fusing import plain_weights
from ..padding import is_readable, up_to_last_token
from .masks import Visibility, recognise, skipped_slots


def band_to_dense(band: Tensor, length: int) -> Tensor:
    """[T or 1, 2s - 1] as [T, T]."""
    taps = band.shape[1]
    tokens = torch.arange(length, device=band.device)
    columns = (tokens - tokens[:, None] + taps // 2 + 1).clamp(0, taps + 1)
    return pad(band, (1, 1)).expand(length, -1).gather(1, columns)


class AFTLayer(nn.Module):
    """The projections `query`, `key`, `value` and `output`, around the weights of a subclass."""

    _has_positions = True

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
        """Gives the position weights of the first tokens, as `aft` takes them.

        Args:
            length: The number `T` of tokens.

        Returns:
            The `bias` `[T, T]` or None, and the `band` `[T or 1, 2s - 1]` or None.
        """
        return None, None

    def _band_at(self, positions: Tensor) -> Tensor | None:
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
        """Mixes the tokens of each sequence.

        Padding takes no position, and does not count towards `seq_len`. A mask `[1, T, B]` marks
        padding, which may lie anywhere. Under a mask `[T, T, B]`, positions count from the first
        token that any query sees, and later hidden tokens keep their places. In a layer with
        position weights, the rows that were skipped are 0.

        Causal masks, padding masks and their intersections take linear time. Any other mask takes
        O(T² C) time, as does every mask `[T, T, B]` under `torch.compile`.

        Args:
            query: The tokens that give the queries, `[T, B, C]`, or `[B, T, C]` if `batch_first`.
            key: The tokens that give the keys, in the same shape.
            value: The tokens that give the values, in the same shape.
            mask: Booleans `[T or 1, T, B or 1]`, in which `mask[i, j, b]` says whether token `i`
                sees token `j`.
            cache: An [`AFTState`][AttentionGrid.AFTState], which is updated in place. These tokens
                then continue the ones that it has seen. The layer or the mask must be causal, and
                the mask covers the new tokens alone.

        Returns:
            The output, in the shape of `query`.
        """
        check_cache(self, cache, AFTState)
        self._check(query, key, value, mask)
        visible = recognise(mask)
        with atomic(cache):
            if mask is None or visible.keys is None or not self._has_positions:
                return self._attend(query, key, value, visible, cache)
            skipped = skipped_slots(visible.keys, closes_gaps=len(mask) == 1)
            if is_readable(skipped) and not skipped.any():
                return self._attend(query, key, value, visible, cache)

            # The skipped slots move to the end, where they change no position.
            order = skipped.byte().argsort(dim=1, stable=True)
            moved = self._reordered(query, order)
            key, value = (moved if x is query else self._reordered(x, order) for x in (key, value))
            out = self._attend(moved, key, value, visible.reordered(order), cache)
            skipped = skipped if self.batch_first else skipped.T
            return self._reordered(out, order.argsort(1)).masked_fill(skipped[..., None], 0)

    def _reordered(self, x: Tensor, order: Tensor) -> Tensor:
        """`x`, in the layer's layout, with each sequence's tokens in `order` [B or 1, T]."""
        rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        rows = rows.take_along_dim(*((order, 1) if self.batch_first else (order.T, 0)))
        return x.flatten(0, 1).index_select(0, rows.flatten()).view(x.shape)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Visibility, cache: AFTState | None
    ) -> Tensor:
        weights = plain_weights(self, ("query", "key", "value", "output"))
        if weights is None:
            q, k, v = self.query(query), self.key(key), self.value(value)
        else:
            q, k, v = (
                linear(query, *weights[0]),
                linear(key, *weights[1]),
                linear(value, *weights[2]),
            )
        if not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        out = self._mix(q, k, v, visible) if cache is None else self._step(q, k, v, visible, cache)
        out = out if self.batch_first else out.transpose(0, 1)
        return self.output(out) if weights is None else linear(out, *weights[3])

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, visible: Visibility) -> Tensor:
        (batch, length, _), limit = q.shape, self.seq_len
        causal, keys, pairs = visible
        # Padding takes no position, so the sequences may still fit. This waits for the device.
        is_long = limit is not None and length > limit
        if is_long and pairs is None and keys is not None and not keys[:, limit:].any():
            q, k, v, keys = (x[:, :limit] for x in (q, k, v, keys))
            return pad(self._mix(q, k, v, Visibility(causal, keys)), (0, 0, 0, length - q.shape[1]))

        self._check_length(length)
        bias, band = self.weights(length)
        if pairs is not None:
            if bias is None:
                bias = q.new_zeros(()) if band is None else band_to_dense(band, length)
            bias, band = bias.where(pairs, -torch.inf), None
            bias = bias if len(bias) == batch else bias[0]
        return aft(q, k, v, bias=bias, band=band, causal=causal or self.causal, key_mask=keys)

    def _step(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Visibility, cache: AFTState
    ) -> Tensor:
        (batch, length, _), keys = q.shape, visible.keys
        if visible.pairs is not None or not (visible.causal or self.causal or length == 1):
            raise ValueError(
                f"{type(self).__name__}: got a cache; expected causal=True or a causal mask, "
                "which may also hide padding"
            )
        cache.check_room(batch, length)
        counted = up_to_last_token(keys) if keys is not None and self._has_positions else keys
        first, positions = cache.next_position, torch.arange(length, device=q.device)
        positions = positions + (first if isinstance(first, int) else first[:, None])
        if self.seq_len is not None and len(cache) + length > self.seq_len:
            # Padding takes no position, so the sequences may still fit. This waits for the device.
            added = length if counted is None else counted.sum(1)
            self._check_length(int(torch.as_tensor(first + added).max()))
            positions = positions.clamp(max=self.seq_len - 1)
        out, state = aft_decode(q, k, v, cache.tensor, band=self._band_at(positions), key_mask=keys)
        cache.append(state, length, counted)
        return out

    def _check_length(self, length: int) -> None:
        if self.seq_len is not None and length > self.seq_len:
            raise ValueError(
                f"{type(self).__name__}: got {length} tokens; "
                f"expected at most seq_len={self.seq_len}"
            )

    def _check(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        axes = "B, T" if self.batch_first else "T, B"
        check_tokens(self, "query", query, self.d_model, axes)
        for name, x in (("key", key), ("value", value)):
            check_tensor(self, name, x)
            if x is not query and x.shape != query.shape:
                raise wrong_shape(self, name, x, f"[{axes}, {self.d_model}], the same as query")
        if mask is None:
            return
        check_tensor(self, "mask", mask)
        first, second, _ = query.shape
        batch, length = (first, second) if self.batch_first else (second, first)
        rows, columns, sequences = mask.shape if mask.ndim == 3 else (-1, -1, -1)
        fits = (rows == 1 or rows == length) and (sequences == 1 or sequences == batch)
        if not (fits and columns == length and mask.dtype is torch.bool):
            shape = f"[{length} or 1, {length}, {batch} or 1]"
            raise refusal(self, "mask", mask, f"torch.bool of shape {shape}")

    def extra_repr(self) -> str:
        return f"seq_len={self.seq_len}, causal={self.causal}, batch_first={self.batch_first}"
