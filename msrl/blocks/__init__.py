"""Building blocks of algorithms: environments, buffers, networks, random streams and storage."""
