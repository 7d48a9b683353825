"""A search over settings, by successive halving."""
