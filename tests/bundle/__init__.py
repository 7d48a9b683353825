"""The bundle that checks and times the CUDA target on a machine without MindSpore."""
