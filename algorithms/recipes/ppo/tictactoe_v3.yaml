total_steps: 819_200
n_envs: 32
n_steps: 64
batch_size: 256
n_epochs: 4
learning_rate: 1e-3
learning_rate_final: 0
ent_coef: 0.1  # a policy that grew sure of itself would never meet a weak opponent's positions
net_arch: [128, 128]
activation: relu
normalize_observations: false
normalize_rewards: false
