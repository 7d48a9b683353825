total_steps: 100_000
learning_rate: 1e-3
learning_rate_final: 1e-5
batch_size: 128
n_step: 3
target_update_interval: 250
exploration_fraction: 0.12
alpha: 0.02
