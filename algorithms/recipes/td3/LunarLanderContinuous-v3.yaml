# With a shorter horizon or n_step, some seeds learn to hover until the time limit.
total_steps: 240_000
batch_size: 128
n_step: 10
train_freq: 3
learning_starts: 5_000
learning_rate_final: 5e-5
tau: 0.02
action_noise: 0.3
action_noise_final: 0.05
gamma: 0.998
