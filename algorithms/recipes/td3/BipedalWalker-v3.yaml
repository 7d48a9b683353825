total_steps: 500_000
buffer_size: 300_000
gamma: 0.98
n_step: 3
learning_starts: 10_000
learning_rate: 7e-4
learning_rate_final: 1e-4
tau: 0.01
