"""Primitives: the rules that emit code."""
