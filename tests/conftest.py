import os

os.environ.setdefault("MSRL_VERIFY", "1")  # every program of every test, after each pass
