"""Environments in subprocesses."""
