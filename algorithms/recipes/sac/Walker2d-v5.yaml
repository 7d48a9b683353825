total_steps: 1_000_000
net_arch: [256, 256]
buffer_size: 1_000_000
learning_starts: 10_000
learning_rate: 3e-4
ent_coef_init: 1.0
gamma: 0.99
normalize_observations: false
normalize_rewards: false
