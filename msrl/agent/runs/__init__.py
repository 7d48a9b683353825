"""A run's folder: naming and finding it, and keeping it in step with an agent that trains."""
