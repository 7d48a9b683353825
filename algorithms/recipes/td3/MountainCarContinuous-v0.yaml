total_steps: 100_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.999
n_step: 10
learning_starts: 40_000
learning_rate_final: 1e-4
action_noise: 0.8
action_noise_final: 0.3
