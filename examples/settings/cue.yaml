# PPO on examples/tasks.py:Cue. A sequence must often hold both the cue and the question.
recurrent: lstm
sequence_length: 64
total_steps: 150_000
net_arch: [64]
n_steps: 64
batch_size: 256
n_epochs: 4
learning_rate: 2e-3
learning_rate_final: 0
ent_coef: 0.01
normalize_observations: false
normalize_rewards: false
