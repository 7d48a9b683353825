total_steps: 999_936
gamma: 0.93
gae_lambda: 0.9
learning_rate: 1e-3
learning_rate_final: 1e-5
log_std_init: -0.5
activation: relu
ent_coef: 0.003
