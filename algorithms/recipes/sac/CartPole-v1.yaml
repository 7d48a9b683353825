total_steps: 50_000
net_arch: [64, 64]
batch_size: 128
n_step: 5
tau: 0.02
learning_rate: 2e-3
learning_rate_final: 1e-5
gamma: 0.997
target_entropy: 0.4
layer_norm: true
ent_coef_init: 1.0
normalize_observations: false
normalize_rewards: false
