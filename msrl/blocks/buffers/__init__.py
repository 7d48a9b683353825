"""Experience kept in Parameters, written and read inside the graph."""
