total_steps: 20_000
net_arch: [64, 64]
tau: 0.01
learning_rate_final: 0
