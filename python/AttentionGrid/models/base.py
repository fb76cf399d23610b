"""What the models are built on, and what a model of your own extends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..layers.cache import PAGE_SIZE, Cache, atomic
from .recorded import Recorded


class AbstractStack(Recorded, ABC):
    """Layers that map [B, N, dim] to [B, N, dim]."""

    dim: int
    causal: bool = False
    has_positions: bool = False
    """Whether the layers know positions, so that the tokens need no position embedding."""

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """Passes the tokens through all layers.

        Args:
            x: The tokens, `[B, N, C]`.
            context: The tokens `[B, M, C]` that cross attention reads.
            mask: Booleans `[B, N]`, False for padding.
            context_mask: Booleans `[B, M]`, False for the padding of `context`.

        Returns:
            The output, `[B, N, C]`.
        """


class AbstractEncoder(AbstractStack):
    """The base of a stack of your own in which a token may depend on every other.

    Set `dim` and write `forward`. Set `has_positions` if the layers know positions, so that the
    tokens need no position embedding.

    Examples:
        >>> class Centre(ag.AbstractEncoder):
        ...     dim = 16
        ...
        ...     def forward(self, x, context=None, mask=None, context_mask=None):
        ...         return x - x.mean(1, keepdim=True)
        >>> net = ag.TransformerWrapper(num_tokens=50, max_seq_len=8, attn_layers=Centre())
        >>> net(torch.tensor([[1, 2, 3]])).shape
        torch.Size([1, 3, 50])
    """


class AbstractDecoder(AbstractStack):
    """The base of a stack of your own in which no token depends on a later one.

    Set `dim`, and write `new_cache` and a `forward` that also takes the keyword `cache`.

    Examples:
        >>> class Bigram(ag.AbstractDecoder):
        ...     dim = 16
        ...
        ...     def forward(self, x, context=None, mask=None, context_mask=None, cache=None):
        ...         return x
        ...
        ...     def new_cache(self, capacity=None):
        ...         return ag.Cache()
        >>> net = ag.TransformerWrapper(num_tokens=50, max_seq_len=8, attn_layers=Bigram())
        >>> ag.AutoregressiveWrapper(net).generate(torch.tensor([[1, 2]]), 4).shape
        torch.Size([1, 4])
    """

    causal = True

    @property
    def reach(self) -> int | None:
        """How many earlier tokens an output depends on through all layers, or None for any."""
        return None

    @abstractmethod
    def new_cache(self, capacity: int | None = None) -> Cache:
        """Makes an empty cache for incremental decoding.

        Args:
            capacity: The most tokens that it takes, padding included. By default there is no limit.

        Returns:
            The state to pass as `cache` with each piece of the sequences.
        """

    def new_paged_cache(self, num_pages: int | None = None, page_size: int = PAGE_SIZE) -> Cache:
        """Makes an empty cache with a `PagedKVCache` for each layer.

        Args:
            num_pages: The number of pages in each layer's pool. By default a pool doubles whenever
                it is full.
            page_size: The number of tokens in a page.

        Returns:
            The state to pass as `cache` with each piece of the sequences.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a paged cache")


class AbstractTransformer(Recorded, ABC):
    """The base of a model of your own that maps token ids to logits.

    It does so in two steps, `hidden_states` and `projection`, so that a loss need not hold every
    logit. Write those two, and set `max_seq_len` and `causal`.

    Examples:
        >>> class Bigram(ag.AbstractTransformer):
        ...     max_seq_len, causal = 8, True
        ...
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.table = torch.nn.Embedding(50, 16)
        ...
        ...     def hidden_states(self, ids, mask=None, **options):
        ...         return self.table(ids)
        ...
        ...     def projection(self):
        ...         return self.table.weight, None
        >>> Bigram()(torch.tensor([[1, 2, 3]])).shape
        torch.Size([1, 3, 50])
    """

    max_seq_len: int
    causal: bool = False

    @abstractmethod
    def hidden_states(self, ids: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        """Computes everything before the output projection.

        Args:
            ids: Integers `[B, N]`.
            mask: Booleans `[B, N]`, False for padding.
            **options: The further keywords of the call, such as `cache`.

        Returns:
            The hidden states, `[B, N, C]`.
        """

    @abstractmethod
    def projection(self) -> tuple[Tensor, Tensor | None]:
        """Gives the linear map that turns hidden states into logits.

        Returns:
            Its weight, `[num_tokens, C]`, and its bias or None.
        """

    def _unfused_head(self) -> Callable[[Tensor], Tensor] | None:
        """What turns hidden states into logits, if `projection` cannot stand in for it."""
        return None

    def _slides(self) -> bool:
        """Whether the last logits of any sequence are those of its last `max_seq_len` tokens."""
        return False

    def _apply_head(self, hidden: Tensor) -> Tensor:
        head = self._unfused_head()
        return nn.functional.linear(hidden, *self.projection()) if head is None else head(hidden)

    def new_cache(self, capacity: int | None = None) -> Cache:
        """Makes an empty cache for incremental decoding.

        Args:
            capacity: The most tokens that it takes, padding included. By default there is no limit.

        Returns:
            The state to pass as `cache` with each piece of the sequences.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a cache")

    def forward(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        return_embeddings: bool = False,
        **options: Any,
    ) -> Tensor:
        """Computes the logits of each position.

        Args:
            ids: Integers `[B, N]`.
            mask: Booleans `[B, N]`, False for padding.
            return_embeddings: Whether to return the hidden states in place of the logits.
            **options: The keywords of `hidden_states`, such as `cache`.

        Returns:
            The logits, `[B, N, num_tokens]`, or the hidden states, `[B, N, C]`.
        """
        with atomic(options.get("cache")):
            hidden = self.hidden_states(ids, mask, **options)
            return hidden if return_embeddings else self._apply_head(hidden)
