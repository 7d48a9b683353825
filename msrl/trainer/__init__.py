"""The Trainer and the handler under it."""
