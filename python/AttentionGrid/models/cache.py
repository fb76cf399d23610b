"""What a model remembers between the steps of decoding."""

from ..layers.cache import Cache, JoinableCache


class ModelCache(Cache):
    """The caches of a model's parts, and where its sequences stand. Get one from `new_cache()`."""


class PagedModelCache(ModelCache, JoinableCache):
    """A `PagedKVCache` for each layer."""

    @property
    def pages_in_use(self) -> int:
        """In each layer's pool."""
        return self.parts[0].pages_in_use
