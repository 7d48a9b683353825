"""Gymnasium environments, stepped in Python. Of these modules, only the batches import MindSpore."""
