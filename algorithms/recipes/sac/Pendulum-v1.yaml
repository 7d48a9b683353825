total_steps: 20_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.98
n_step: 2
learning_rate: 3e-3
learning_rate_final: 1e-4
tau: 0.01
ent_coef_init: 1.0
normalize_observations: false
normalize_rewards: false
