# DQN on examples/tasks.py:BitFlip.
her: true
total_steps: 60_000
net_arch: [256]
batch_size: 128
gamma: 0.9
train_freq: 2
learning_rate_final: 1e-4
learning_rate: 1e-3
n_step: 1
double_q: false
target_update_interval: 500
normalize_observations: false
normalize_rewards: false
