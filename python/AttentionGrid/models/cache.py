"""What a model remembers between the steps of decoding."""

from ..layers.cache import Cache, JoinableCache


class ModelCache(Cache):
    """The caches of a model's parts, and where its sequences stand.

    Get one from the `new_cache()` of a [`Decoder`][AttentionGrid.Decoder] or a
    [`TransformerWrapper`][AttentionGrid.TransformerWrapper]. Its `select` and `clear` reach every
    layer.

    Args:
        parts: The caches of the model's parts, in order.
        capacity: The most tokens that it takes, padding included. By default there is no limit.

    Examples:
        >>> decoder = ag.Decoder(16, depth=2, heads=2)
        >>> cache = decoder.new_cache()
        >>> out = decoder(torch.randn(3, 5, 16), cache=cache)
        >>> len(cache.parts), cache.lengths
        (2, tensor([5, 5, 5]))
    """


class PagedModelCache(ModelCache, JoinableCache):
    """A `PagedKVCache` for each layer."""

    @property
    def pages_in_use(self) -> int:
        """In each layer's pool."""
        return self.parts[0].pages_in_use
