total_steps: 1_024_000
reported_return: sum
gamma: 0.95
learning_rate_final: 0
