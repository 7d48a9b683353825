# PPO on examples/tasks.py:Switchbacks.
exploration_bonus: rnd
total_steps: 500_000
batch_size: 256
n_epochs: 4
learning_rate: 1e-3
learning_rate_final: 0
ent_coef: 0.01
normalize_observations: false
normalize_rewards: false
