"""Environments: compiled ones, written in MindSpore operators, and Gymnasium's, behind one interface."""
