total_steps: 50_000
learning_rate: 2e-3
learning_rate_final: 1e-5
n_step: 5
target_update_interval: 250
v_min: 0
v_max: 200
gamma: 0.995
