# With a shorter horizon or n_step, some seeds learn to hover until the time limit.
total_steps: 240_000
batch_size: 128
n_step: 10
train_freq: 3
learning_starts: 5_000
learning_rate_final: 5e-5
tau: 0.02
gamma: 0.998
ent_coef_init: 1.0
normalize_observations: false
normalize_rewards: false
