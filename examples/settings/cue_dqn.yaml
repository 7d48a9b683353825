# DQN on examples/tasks.py:Cue. A sequence, of 32 steps here, must often hold both the cue and the question.
recurrent: gru
total_steps: 60_000
batch_size: 256
train_freq: 4
learning_rate: 1e-3
n_step: 1
double_q: false
target_update_interval: 500
gamma: 0.99
normalize_observations: false
normalize_rewards: false
