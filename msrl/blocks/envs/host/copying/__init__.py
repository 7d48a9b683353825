"""Copies of an environment that are, and stay, the one that its user made."""
