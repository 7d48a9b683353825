"""The same training work, timed on msrl and on its peers: `python -m benchmarks.speed --help`."""
