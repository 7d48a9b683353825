"""How well the defaults do on tasks in natural units, beside a hand-written rule."""
