total_steps: 120_000
learning_rate: 3e-3
learning_rate_final: 1e-5
batch_size: 128
buffer_size: 120_000
n_step: 5
train_freq: 4
target_update_interval: 300
scale_observations: true
exploration_final_eps: 0.01
exploration_fraction: 0.02
net_arch: [128, 128]
double_q: false
gamma: 0.99
normalize_observations: false
normalize_rewards: false
