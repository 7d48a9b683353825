total_steps: 40_000
net_arch: [64, 64]
tau: 0.02
learning_rate_final: 0
