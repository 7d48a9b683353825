"""What a release promises: its stored runs open, and programs written against it run."""
