total_steps: 1_200_000
n_steps: 100
gamma: 0.93
learning_rate_final: 1e-5
activation: relu
ent_coef: 0.003
