# The small CNN of data-efficient Rainbow: its updates cost less than the game's own steps.
total_steps: 3_072_000
cnn_arch: [[32, 5, 5], [64, 5, 5]]
net_arch: [256]
n_epochs: 2
batch_size: 64
q_lambda: 0.8
learning_rate_final: 1e-5
exploration_fraction: 0.08
exploration_final_eps: 0.005
