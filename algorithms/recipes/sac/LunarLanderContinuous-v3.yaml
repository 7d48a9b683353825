total_steps: 160_000
batch_size: 128
n_step: 3
train_freq: 2
learning_starts: 5_000
learning_rate_final: 5e-5
tau: 0.01
