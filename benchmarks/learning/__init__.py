"""Trains the recipes to the end and scores them in Gymnasium. Run `python -m benchmarks.learning --help`."""
