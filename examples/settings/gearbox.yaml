# PPO on examples/tasks.py:Gearbox.
total_steps: 200_000
batch_size: 256
gamma: 0
learning_rate: 3e-3
learning_rate_final: 0
ent_coef: 0.02
normalize_observations: false
normalize_rewards: false
