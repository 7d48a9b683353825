total_steps: 2_500_608
n_envs: 8
n_steps: 256
batch_size: 256
gamma: 0.99
net_arch: [128, 128]
learning_rate: 4e-4
learning_rate_final: 1e-5
log_std_init: -0.7
normalize_observations: true
normalize_rewards: true
