total_steps: 180_000
batch_size: 128
n_step: 5
train_freq: 3
learning_starts: 5_000
learning_rate_final: 5e-5
gamma: 0.995
tau: 0.02
