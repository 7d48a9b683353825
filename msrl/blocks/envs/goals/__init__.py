"""Environments with goals, for hindsight replay."""
