total_steps: 300_000
net_arch: [128, 128]
learning_rate: 1e-3
learning_rate_final: 2e-5
batch_size: 128
n_step: 3
train_freq: 4
target_update_interval: 250
dueling: true
exploration_fraction: 0.15
double_q: true
exploration_final_eps: 0.1
gamma: 0.99
normalize_observations: false
normalize_rewards: false
