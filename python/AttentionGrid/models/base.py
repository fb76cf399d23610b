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
        """
        Args:
            x: [B, N, dim].
            context: [B, M, C] for cross attention.
            mask: boolean [B, N], False for padding.
            context_mask: boolean [B, M], False for padding.
        """


class AbstractEncoder(AbstractStack):
    """A stack in which a token may depend on every other."""


class AbstractDecoder(AbstractStack):
    """A stack in which no token depends on a later one. Its `forward` also takes `cache=`."""

    causal = True

    @property
    def reach(self) -> int | None:
        """How many earlier tokens an output depends on through all layers, if that is bounded."""
        return None

    @abstractmethod
    def new_cache(self, capacity: int | None = None) -> Cache:
        """An empty state for incremental decoding of at most `capacity` tokens, or any number."""

    def new_paged_cache(self, num_pages: int | None = None, page_size: int = PAGE_SIZE) -> Cache:
        """The same with a `PagedKVCache` of these sizes for each layer."""
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a paged cache")


class AbstractTransformer(Recorded, ABC):
    """Token ids to logits, in two steps, so that a loss need not hold every logit."""

    max_seq_len: int
    causal: bool = False

    @abstractmethod
    def hidden_states(self, ids: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        """[B, N, C] for integers [B, N]. `mask` is boolean [B, N], False for padding."""

    @abstractmethod
    def projection(self) -> tuple[Tensor, Tensor | None]:
        """The weight [tokens, C] and the bias that turn hidden states into logits."""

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
        """An empty state to pass as `cache=`, for at most `capacity` tokens or any number."""
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a cache")

    def forward(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        return_embeddings: bool = False,
        **options: Any,
    ) -> Tensor:
        """The logits [B, N, tokens], or with `return_embeddings` the hidden states."""
        with atomic(options.get("cache")):
            hidden = self.hidden_states(ids, mask, **options)
            return hidden if return_embeddings else self._apply_head(hidden)
