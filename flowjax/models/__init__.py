"""One decoder for every model family, with its loading and sharding."""
