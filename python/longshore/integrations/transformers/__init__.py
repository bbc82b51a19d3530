"""A prefix cache for transformers' language models, in host memory and on disk."""

from longshore.integrations.transformers._cache import PrefixCache, Stats

__all__ = ["PrefixCache", "Stats"]
