"""Renders a Program as C, and builds it."""
