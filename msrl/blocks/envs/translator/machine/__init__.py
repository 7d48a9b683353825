"""What a translated program runs on. Only `layout` can be imported without Numba."""
