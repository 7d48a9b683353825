# Rainbow for 100,000 steps of an Atari game (van Hasselt et al., 2019).
total_steps: 100_000
cnn_arch: [[32, 5, 5], [64, 5, 5]]  # these strides leave out a frame's last 9 rows and columns
net_arch: [256]
noisy_std: 0.1
learning_rate: 1e-4
learning_rate_final: null
batch_size: 32
buffer_size: 100_000
learning_starts: 1600
train_freq: 1
n_step: 20
target_update_interval: 2000
v_min: -10
v_max: 10
clip_reward: true
terminal_on_life_loss: true
