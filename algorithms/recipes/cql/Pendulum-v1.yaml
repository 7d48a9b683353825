total_steps: 15_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.98
tau: 0.02
n_action_samples: 3
learning_rate: 2e-3
learning_rate_final: 1e-4
