total_steps: 499_712
learning_rate_final: 1e-5
normalize_observations: true
