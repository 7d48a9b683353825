total_steps: 819_200
n_envs: 32
n_steps: 64
batch_size: 256
n_epochs: 4
learning_rate: 1e-3
learning_rate_final: 0
ent_coef: 0.05
net_arch: [256, 256]
activation: relu
normalize_observations: false
normalize_rewards: false
