"""Agents, the catalogue and evaluation. Importing this package imports none of them, or MindSpore."""
