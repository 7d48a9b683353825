total_steps: 600_000
gamma: 0.997
n_step: 16
train_freq: 2
learning_rate: 1e-3
learning_rate_final: 2e-5
ent_coef: 0.01
max_grad_norm: null
