# With its noise alone, the lander learns to hover.
total_steps: 300_000
net_arch: [128, 128]
learning_rate: 1e-3
learning_rate_final: 2e-5
batch_size: 128
gamma: 0.995
train_freq: 4
target_update_interval: 500
noisy_std: 0.2
exploration_initial_eps: 1.0
exploration_final_eps: 0.03
exploration_fraction: 0.15
v_min: -150
v_max: 250
