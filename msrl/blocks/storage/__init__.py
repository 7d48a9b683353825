"""What is kept on disk: networks, checkpoint sets, metrics and the run folder that holds them."""
