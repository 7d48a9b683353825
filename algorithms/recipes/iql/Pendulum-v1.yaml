total_steps: 30_000
net_arch: [64, 64]
gamma: 0.98
tau: 0.02
learning_rate: 2e-3
learning_rate_final: 1e-4
