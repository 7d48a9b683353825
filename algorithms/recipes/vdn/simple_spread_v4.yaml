total_steps: 400_000
gamma: 0.9
n_step: 3
