total_steps: 50_000
learning_rate: 1e-3
learning_rate_final: 1e-6
n_step: 5
double_q: true
dueling: true
exploration_final_eps: 0.15
gamma: 0.997
