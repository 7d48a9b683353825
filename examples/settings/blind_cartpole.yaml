# PPO on examples/tasks.py:blind_cartpole.
recurrent: lstm
total_steps: 300_000
net_arch: [64]
n_steps: 64
batch_size: 256
n_epochs: 8
gamma: 0.98
gae_lambda: 0.9
learning_rate: 1.5e-3
learning_rate_final: 0
normalize_observations: true
normalize_rewards: true
