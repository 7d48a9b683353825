"""Measurements of msrl. They run from a checkout and are not installed with it."""
