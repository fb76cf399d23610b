"""What a model expects of a mechanism, and why padding, packing and caching change nothing."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from .. import patterns
from ..checks import name_of
from ..patterns import Pattern
from .cache import AttendingCache, Cache, atomic
from .checks import check_cache, check_sequences, check_takes_int8
from .packing import check_pattern, document_rule, each_document, find_documents, only_packs
from .padding import in_sorted_order, is_readable, is_sorted
from .rotary import Rotary


class AbstractAttention(nn.Module, ABC):
    """The interface that a model expects of a mechanism: a map from `[B, N, C]` to `[B, N, C]`.

    Derive from it and write `forward` to put a mechanism of your own into any stack. To decode from
    a cache, also write `new_cache`. A causal layer that is given a cache continues the sequences
    that the cache has seen, and its outputs equal those of one pass over the whole.

    Examples:
        >>> class Mean(ag.AbstractAttention):
        ...     def __init__(self, d_model, num_heads, causal):
        ...         super().__init__()
        ...
        ...     def forward(self, x, mask=None, *, cache=None):
        ...         return x.mean(1, keepdim=True).expand_as(x)
        >>> ag.Encoder(16, 1, attention=Mean)(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    causal: bool = False
    is_recurrent: ClassVar = False
    """Whether it knows the order of tokens by itself. Beside other layers, a stack then leaves its
    rotary embedding and ALiBi to those."""
    takes_pages: bool = False
    """Whether `cache` may be a `PagedKVCache`."""
    takes_int8: bool = False
    """Whether `cache` may have `kv_dtype=torch.int8`. `new_cache` then takes that keyword."""

    @abstractmethod
    def forward(self, x: Tensor, mask: Tensor | None = None, *, cache: Any = None) -> Tensor:
        """Mixes the tokens of each sequence.

        Args:
            x: The tokens, `[B, N, C]`.
            mask: Booleans `[B, N]`, False for padding. It covers `x` alone, and not what is cached.
            cache: A cache from `new_cache`, which is updated in place. It needs a causal layer.

        Returns:
            The output, `[B, N, C]`.
        """

    def new_cache(self, capacity: int | None = None) -> Cache:
        """Makes an empty cache for incremental decoding.

        Args:
            capacity: The most tokens that it takes, padding included. By default there is no limit.

        Returns:
            The state to pass as `cache` with each piece of the sequences.

        Raises:
            NotImplementedError: If the layer cannot decode from a cache.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a cache")

    def use_rotary(self, rotary: Rotary) -> None:
        """Makes the layer rotate its queries and keys by their positions.

        Args:
            rotary: The embedding, which layers may share.

        Raises:
            NotImplementedError: If the mechanism has no queries and keys to rotate.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot use a rotary embedding")

    def use_alibi(self) -> None:
        """Adds ALiBi: each head subtracts a fixed multiple of the distance from its logits.

        Raises:
            NotImplementedError: If the mechanism cannot take ALiBi.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot use ALiBi")


# What a class declares about these methods lapses in a subclass that replaces one of them.
_DECLARATIONS = {
    "takes_pages": {"attend"},
    "takes_int8": {"attend", "_mix"},
    "packs_in_place": {"attend", "pattern"},
    "_ignores_gaps": {"attend", "pattern"},
}


class TokenMixer(AbstractAttention):
    """The base of the library's mechanisms. Its `_mix` gets sequences without gaps."""

    d_model: int
    packs_in_place: bool = False
    """Whether a document may start at any slot. Otherwise each is moved to a row of its own."""
    _cache_kind: ClassVar[type[Cache]]
    _shown: ClassVar[tuple[str, ...]] = ()  # The settings in its repr.
    _takes_patterns: ClassVar = False
    _starts_at_slot_0: ClassVar = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name, methods in _DECLARATIONS.items():
            nearest = next(vars(x) for x in cls.__mro__ if vars(x).keys() & {name, *methods})
            if name not in nearest:
                setattr(cls, name, False)

    @property
    def _ignores_gaps(self) -> bool:
        """Whether padding between two tokens changes nothing as it is."""
        return False

    @abstractmethod
    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        """`forward` after its checks. It gets a `pattern` only if `_takes_patterns`."""

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Mixes the tokens of each sequence.

        A padded sequence gives what it gives alone, wherever its padding lies. Padding may hold any
        values, and its rows of the output are 0.

        Args:
            x: The tokens, `[B, N, C]`.
            mask: Booleans `[B, N]`, False for padding. It covers `x` alone, and not what is cached.
            pattern: With `patterns.packed` or `patterns.documents`, each document gives what it
                gives alone. [`SelfAttention`][AttentionGrid.SelfAttention] and its subclasses also
                take any other pattern, which hides further keys. A call with a cache takes none.
            cache: A cache from `new_cache`, which is updated in place. It needs a causal layer.

        Returns:
            The output, `[B, N, C]`.
        """
        check_sequences(self, x, mask, self.d_model)
        return self._run(x, mask, pattern, cache)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._shown)

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        pattern: Pattern | None,
        cache: Cache | None,
        **per_token: Tensor,
    ) -> Tensor:
        """`forward` of checked tokens, and of tensors [B, N] that move with them."""
        if pattern is not None:
            check_pattern(self, pattern)
            if cache is not None:
                raise ValueError(
                    f"{name_of(self)}: got attn_mask or pattern; expected neither with a cache"
                )
            return self._mix_within(pattern, x, mask, **per_token)
        if cache is not None and mask is not None and is_readable(mask) and mask.all():
            mask = None  # A step without a mask never reads the earlier ones.
        mix = self._mix if mask is None else self._mix_padded
        if cache is None:
            return mix(x, mask, None, **per_token)
        if not (self.causal and isinstance(cache, self._cache_kind)):
            kind = AttendingCache if self.takes_pages else self._cache_kind
            check_cache(self, cache, kind, self.causal)
        if cache.kv_dtype is not None:
            check_takes_int8(self)
        with atomic(cache):
            return mix(x, mask, cache, **per_token)

    def _mix_padded(self, x: Tensor, mask: Any, cache: Cache | None, **per_token: Tensor) -> Tensor:
        if self._starts_at_slot_0:
            keys = ~mask
        elif cache is not None:
            keys = mask  # Tokens last, so that the next step follows them with no move.
        elif self._ignores_gaps:
            return self._mix(x, mask, None, **per_token)
        else:
            keys = ~mask & (mask.cumsum(1) > 0)  # Each first token stays where it is.
        if is_sorted(keys):
            return self._mix(x, mask, cache, **per_token)
        mix = partial(self._mix, cache=cache)
        return in_sorted_order(mix, keys.byte(), x, mask=mask, **per_token)

    def _mix_within(
        self, pattern: Pattern, x: Tensor, mask: Tensor | None, **per_token: Tensor
    ) -> Tensor:
        rule, name = document_rule(pattern), type(self).__name__
        if rule is not None and only_packs(pattern):
            if not self.packs_in_place:
                return each_document(
                    self, partial(self._mix, cache=None), pattern, x, mask, **per_token
                )
            may_have_gaps = mask is not None or rule[0] != "packed"
            if may_have_gaps and not self._ignores_gaps:
                documents = find_documents(self, pattern, mask, x)
                if documents is not None and not is_sorted(documents.ids):
                    per_token |= {"mask": documents.mask, "ids": documents.ids}
                    return in_sorted_order(self._mix_documents, documents.ids, x, **per_token)
        elif not self._takes_patterns:
            raise TypeError(f"{name}: got the pattern {pattern}; expected only packed or documents")
        elif rule is not None and not self.packs_in_place:
            raise ValueError(
                f"{name}: got the pattern {pattern}; expected {rule[0]} alone, since the class "
                "does not declare packs_in_place = True"
            )
        return self._mix(x, mask, None, pattern=pattern, **per_token)

    def _mix_documents(self, x: Tensor, mask: Tensor, ids: Tensor, **per_token: Tensor) -> Tensor:
        return self._mix(x, mask, None, pattern=patterns.documents(ids), **per_token)
