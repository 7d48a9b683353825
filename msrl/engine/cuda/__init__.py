"""The CUDA target: a program as one persistent kernel on an NVIDIA card."""
