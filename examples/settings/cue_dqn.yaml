# DQN on examples/tasks.py:Cue. A sequence, of 32 steps here, must often hold both the cue and the question.
recurrent: gru
total_steps: 60_000
batch_size: 256
train_freq: 4
