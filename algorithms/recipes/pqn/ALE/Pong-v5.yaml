# The two convolutions of the first DQN paper, whose updates cost no more than the game's own steps.
total_steps: 4_096_000
n_envs: 32
cnn_arch: [[16, 8, 4], [32, 4, 2]]
net_arch: [256]
n_epochs: 2
q_lambda: 0.8
learning_rate_final: 1e-5
exploration_fraction: 0.06
exploration_final_eps: 0.005
