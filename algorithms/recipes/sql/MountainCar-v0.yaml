total_steps: 120_000
net_arch: [128, 128]
learning_rate: 4e-3
learning_rate_final: 1e-5
batch_size: 128
buffer_size: 20_000
gamma: 0.98
n_step: 3
train_freq: 2
target_update_interval: 600
exploration_fraction: 0.2
alpha: 0.005
scale_observations: true
