"""The compiled environments that come with msrl."""
