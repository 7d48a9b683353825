"""Stand-ins: plain Python that is translated in place of a function that is written in C.

`isinstance`, an array's `ndim` and a loop over a tuple are settled as the code is translated. Any `raise`
leaves the step to Python, which then raises its own exception.
"""
