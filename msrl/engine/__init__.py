"""Runs a MindSpore graph as native code. Nothing in this package knows about reinforcement learning."""
