total_steps: 300_000
gamma: 0.95
learning_rate: 1e-3
learning_rate_final: 1e-5
log_std_init: -0.5
max_grad_norm: null
