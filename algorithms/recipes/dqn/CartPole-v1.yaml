total_steps: 50_000
learning_rate: 2e-3
learning_rate_final: 1e-5
batch_size: 128
n_step: 5
target_update_interval: 250
exploration_fraction: 0.2
double_q: true
