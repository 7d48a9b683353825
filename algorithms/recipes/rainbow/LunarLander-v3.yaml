total_steps: 200_000
net_arch: [128, 128]
learning_rate_final: 2e-5
batch_size: 128
gamma: 0.995
n_step: 5
train_freq: 4
v_min: -150
v_max: 250
