"""Record offsets: building them, and storing them in the cache, in sidecars and in DALI's format."""
