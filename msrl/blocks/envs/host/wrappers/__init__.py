"""What msrl puts around a user's environment: Atari's preprocessing, masks and reported returns."""
