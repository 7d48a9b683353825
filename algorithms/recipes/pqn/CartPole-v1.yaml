total_steps: 300_032
learning_rate: 1e-3
learning_rate_final: 0
exploration_fraction: 0.2
