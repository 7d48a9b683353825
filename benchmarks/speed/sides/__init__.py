"""One module for each library, which turns a job into that library's calls.

Each runs as a process of its own, in the library's virtual environment, and imports nothing from the
harness but `protocol`.
"""
