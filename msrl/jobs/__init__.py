"""Training in other processes: several seeds, and sweeps. Only those processes import MindSpore."""
