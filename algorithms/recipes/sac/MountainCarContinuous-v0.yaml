total_steps: 100_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.999
n_step: 10
learning_starts: 40_000
learning_rate_final: 1e-4
ent_coef: 0.05
