"""Environments with several agents. Each is stepped as one environment with joint spaces: see `layout`."""
