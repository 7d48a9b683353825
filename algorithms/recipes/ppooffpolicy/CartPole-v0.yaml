total_steps: 200_000
learning_rate: 1e-3
learning_rate_final: 1e-5
ent_coef: 0.01
max_grad_norm: null
