"""Embeddings and an output projection around a stack."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_count, check_probability
from ..layers.cache import PAGE_SIZE, atomic, kv_dtype_keyword
from ..layers.checks import check_cache, check_flags, check_kind, check_tensor, refusal
from ..layers.fusing import is_plain
from ..layers.packing import find_documents
from ..layers.padding import token_positions
from ..patterns import Pattern
from .base import AbstractDecoder, AbstractStack, AbstractTransformer
from .cache import ModelCache, PagedModelCache

_POSITIONS = ("learned", "sinusoidal", "none")


def _is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int64, torch.int32)


def check_ids(owner: object, name: str, ids: Tensor, mask: Tensor | None) -> None:
    """`ids` must be integers [B, N], and `mask` None or their flags."""
    check_tensor(owner, name, ids)
    if ids.ndim != 2 or not _is_index(ids):
        raise refusal(owner, name, ids, "torch.int64 or torch.int32 of shape [B, N]")
    check_flags(owner, "mask", mask, ids.shape[0], ids.shape[1])


def _look_up(table: nn.Module, name: str, indices: Tensor) -> Tensor:
    try:
        return table(indices)
    except IndexError:
        if not isinstance(table, nn.Embedding):
            raise
        raise IndexError(
            f"TransformerWrapper: {name} has values from {indices.min()} to {indices.max()}; "
            f"expected 0 to {table.num_embeddings - 1}"
        ) from None


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """Channels 2p and 2p + 1 are the sine and cosine of position / 10000^(2p / dim)."""
    channels = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None] * 10000 ** -(channels / dim)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :dim]


class TransformerWrapper(AbstractTransformer):
    """Embeddings and an output projection around a stack, which map token ids to logits.

    Args:
        num_tokens: The size of the vocabulary.
        max_seq_len: The number of learned positions, and the most tokens that `generate` shows the
            model.
        attn_layers: An [`Encoder`][AttentionGrid.Encoder], a [`Decoder`][AttentionGrid.Decoder] or
            a stack of your own.
        emb_dropout: The probability of dropping an element of the embeddings in training.
        tie_embedding: Whether the token embedding also serves as the output projection.
        pos_emb: The position embedding: `"learned"`, `"sinusoidal"` or `"none"`. The default is
            `"learned"`, or `"none"` if the stack has rotary embedding or ALiBi.
        emb_scale: What multiplies the token embedding, whose rows start with a length of about 1.
        logits_bias: Whether the output projection has a bias.

    Examples:
        >>> decoder = ag.Decoder(16, depth=1, heads=2)
        >>> net = ag.TransformerWrapper(num_tokens=50, max_seq_len=8, attn_layers=decoder)
        >>> net(torch.tensor([[1, 2, 3]])).shape
        torch.Size([1, 3, 50])
    """

    def __init__(
        self,
        *,
        num_tokens: int,
        max_seq_len: int,
        attn_layers: AbstractStack,
        emb_dropout: float = 0.0,
        tie_embedding: bool = False,
        pos_emb: str | None = None,
        emb_scale: float = 1.0,
        logits_bias: bool = False,
    ) -> None:
        super().__init__()
        expected = "an AbstractEncoder or an AbstractDecoder"
        check_kind(self, "attn_layers", attn_layers, AbstractStack, expected)
        if pos_emb is None:
            pos_emb = "none" if attn_layers.has_positions else "learned"
        check_choice(self, "pos_emb", pos_emb, _POSITIONS)
        dim = attn_layers.dim
        self.num_tokens = check_count(self, "num_tokens", num_tokens)
        self.max_seq_len = check_count(self, "max_seq_len", max_seq_len)
        self.causal = attn_layers.causal
        self.emb_scale = emb_scale
        self.sinusoidal = pos_emb == "sinusoidal"

        def table(rows: int) -> nn.Embedding:
            return nn.Embedding.from_pretrained(torch.randn(rows, dim) * dim**-0.5, freeze=False)

        self.token_emb = table(num_tokens)
        self.pos_emb = table(max_seq_len) if pos_emb == "learned" else None
        self.emb_dropout = nn.Dropout(check_probability(self, "emb_dropout", emb_dropout))
        self.attn_layers = attn_layers
        self.to_logits = None if tie_embedding else nn.Linear(dim, num_tokens, bias=False)
        self.logits_bias = nn.Parameter(torch.zeros(num_tokens)) if logits_bias else None

    def hidden_states(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        cache: ModelCache | None = None,
        **options: Any,
    ) -> Tensor:
        """Computes everything before the output projection.

        Args:
            ids: Integers `[B, N]`. Padding may hold any number.
            mask: Booleans `[B, N]`, False for padding, which takes no position.
            positions: Integers `[B or 1, N]` for the learned or sinusoidal embedding. By default
                they count up in each sequence or packed document, as those of rotary embedding and
                ALiBi always do.
            cache: A cache from `new_cache` or `new_paged_cache`, which is updated in place.
            **options: The keywords of the stack, such as `context`, `context_mask` and `pattern`.

        Returns:
            The hidden states, `[B, N, C]`.
        """
        check_ids(self, "ids", ids, mask)
        check_cache(self, cache, ModelCache)
        if cache is not None:
            cache.check_room(*ids.shape)
        x = _look_up(self.token_emb, "ids", ids if mask is None else ids.where(mask, 0))
        if self.emb_scale != 1:
            x = x * self.emb_scale
        if self.pos_emb is not None or self.sinusoidal or positions is not None:
            positions = self._positions(ids, mask, positions, cache, options.get("pattern"))
            if self.pos_emb is not None:
                x = x + _look_up(self.pos_emb, "positions", positions)
            elif self.sinusoidal:
                x = x + sinusoids(positions, x.shape[2]).to(x)
        if cache is None:
            return self.attn_layers(self.emb_dropout(x), mask=mask, **options)
        with atomic(cache):
            cache.advance(ids.shape[0], ids.shape[1], mask, ids.device)
            return self.attn_layers(self.emb_dropout(x), mask=mask, cache=cache.part(0), **options)

    def projection(self) -> tuple[Tensor, Tensor | None]:
        head = self.to_logits
        bias: Tensor | None = self.logits_bias
        if head is None:
            return self._token_table(), bias
        if type(head).forward is not nn.Linear.forward:
            raise TypeError(
                f"TransformerWrapper: to_logits is a {torch.typename(head)}, which no weight and "
                "bias describe; expected an nn.Linear. Call the model for its logits"
            )
        if (own := head.bias) is not None:
            bias = own if bias is None else own + bias
        return head.weight, bias

    def _unfused_head(self) -> Callable[[Tensor], Tensor] | None:
        head = self.to_logits
        overridden = type(self).projection is not TransformerWrapper.projection
        if head is None or overridden or is_plain(head, nn.Linear):
            return None
        bias = self.logits_bias
        return head if bias is None else lambda hidden: head(hidden) + bias

    def _token_table(self) -> Tensor:
        """[num_tokens, C]. A wrapped or quantised embedding shows its rows only when called."""
        table: nn.Module = self.token_emb
        if isinstance(table, nn.Embedding):
            return table.weight
        device = next((x.device for x in self.parameters()), None)
        return table(torch.arange(self.num_tokens, device=device)[None])[0]

    def new_cache(
        self, capacity: int | None = None, *, kv_dtype: torch.dtype | None = None
    ) -> ModelCache:
        """Makes an empty cache for incremental decoding, which needs a decoder.

        Args:
            capacity: The most tokens that it takes, padding included. By default there is no limit.
            kv_dtype: With `torch.int8`, keys and values are kept in int8, which takes little more
                than half the memory of 16 bits.

        Returns:
            The state to pass as `cache` with each piece of the sequences.
        """
        part = self._decoder().new_cache(capacity, **kv_dtype_keyword(kv_dtype))
        return ModelCache([part], capacity)

    def new_paged_cache(
        self,
        num_pages: int | None = None,
        page_size: int = PAGE_SIZE,
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> PagedModelCache:
        """Makes an empty cache with a `PagedKVCache` for each layer.

        Args:
            num_pages: The number of pages in each layer's pool. By default a pool doubles whenever
                it is full.
            page_size: The number of tokens in a page.
            kv_dtype: With `torch.int8`, keys and values are kept in int8, which takes little more
                than half the memory of 16 bits.

        Returns:
            The state to pass as `cache`. It also has the `add` and `pages_in_use` of a
                [`PagedKVCache`][AttentionGrid.PagedKVCache].
        """
        part = self._decoder().new_paged_cache(num_pages, page_size, **kv_dtype_keyword(kv_dtype))
        return PagedModelCache([part])

    def _slides(self) -> bool:
        if self.pos_emb is not None or self.sinusoidal:
            return False
        reach = self.attn_layers.reach if isinstance(self.attn_layers, AbstractDecoder) else None
        is_own = type(self).hidden_states is TransformerWrapper.hidden_states
        return is_own and reach is not None and reach < self.max_seq_len

    def _decoder(self) -> AbstractDecoder:
        check_kind(self, "attn_layers", self.attn_layers, AbstractDecoder, "a Decoder for a cache")
        return cast(AbstractDecoder, self.attn_layers)

    def _positions(
        self,
        ids: Tensor,
        mask: Tensor | None,
        given: Tensor | None,
        cache: ModelCache | None,
        pattern: Pattern | None,
    ) -> Tensor:
        batch, length = ids.shape
        if given is not None:
            check_tensor(self, "positions", given)
            if not _is_index(given) or given.shape not in ((1, length), (batch, length)):
                expected = f"torch.int64 or torch.int32 of shape [{batch} or 1, {length}]"
                raise refusal(self, "positions", given, expected)
            return given
        positions = token_positions(mask, 0 if cache is None else cache.next_position, ids)
        if (documents := find_documents(self, pattern, mask, ids)) is not None:
            positions, _ = documents.places()
        total = length + (0 if cache is None else len(cache))
        if self.pos_emb is not None and total > self.max_seq_len:
            # Padding takes no position, so the sequences may still fit. This waits for the device.
            if isinstance(positions, Tensor) and positions.numel():
                total = int(positions.max()) + 1
            if total > self.max_seq_len:
                raise ValueError(
                    f"TransformerWrapper: got {total} tokens; "
                    f"expected at most max_seq_len={self.max_seq_len}"
                )
        if isinstance(positions, Tensor):
            return positions.clamp(min=0)
        return torch.arange(positions, positions + length, device=ids.device)
