total_steps: 599_936
gamma: 0.997
learning_rate: 2e-3
learning_rate_final: 2e-5
ent_coef: 0.001
normalize_observations: true
normalize_advantage: true
