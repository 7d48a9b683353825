# With less entropy or a shorter horizon, the lander learns to hover until the time limit.
total_steps: 799_744
gamma: 0.9999
learning_rate: 3e-3
learning_rate_final: 2e-5
ent_coef: 0.05
normalize_observations: true
normalize_advantage: true
n_envs: 16
n_steps: 32
activation: relu
gae_lambda: 0.97
