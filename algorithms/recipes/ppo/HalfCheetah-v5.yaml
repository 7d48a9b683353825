total_steps: 999_424
n_envs: 8
n_steps: 256
batch_size: 128
net_arch: [128, 128]
activation: relu
gamma: 0.98
gae_lambda: 0.92
learning_rate: 3e-4
learning_rate_final: 1e-5
log_std_init: -1
normalize_observations: true
normalize_rewards: true
