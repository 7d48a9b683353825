total_steps: 200_000
buffer_size: 200_000
batch_size: 128
gamma: 0.98
learning_starts: 10_000
learning_rate_final: 2e-4
tau: 0.01
