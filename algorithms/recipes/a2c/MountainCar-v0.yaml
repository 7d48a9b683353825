total_steps: 999_936
n_envs: 16
n_steps: 8
gae_lambda: 1.0
learning_rate: 1e-3
learning_rate_final: 1e-4
normalize_observations: true
