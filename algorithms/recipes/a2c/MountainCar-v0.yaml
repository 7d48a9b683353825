total_steps: 999_936
n_envs: 16
gae_lambda: 0.9
learning_rate: 4e-3
learning_rate_final: 2e-4
normalize_observations: true
ent_coef: 0.003
