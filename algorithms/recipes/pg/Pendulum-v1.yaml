total_steps: 2_000_000
n_steps: 200
gamma: 0.95
learning_rate_final: 1e-5
log_std_init: -0.5
normalize_observations: true
