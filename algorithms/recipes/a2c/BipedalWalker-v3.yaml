total_steps: 4_999_936
n_envs: 16
gae_lambda: 0.9
learning_rate: 1e-3
learning_rate_final: 1e-5
log_std_init: -0.7
normalize_observations: true
