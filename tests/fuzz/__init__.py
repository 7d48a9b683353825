"""Generated programs for the engine. `python -m tests.fuzz --help` says how to run many."""
