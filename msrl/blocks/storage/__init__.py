"""What is kept on disk: networks, checkpoints, metrics and the run folder that holds them."""
