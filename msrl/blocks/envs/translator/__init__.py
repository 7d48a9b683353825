"""Translates plain Python and NumPy into a program that Numba compiles. docs/translator.md has the design."""
