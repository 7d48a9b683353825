total_steps: 499_968
learning_rate: 1e-3
learning_rate_final: 1e-5
ent_coef: 0.001
