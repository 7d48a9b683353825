# Random actions seldom find the goal, so many are taken, and priorities pick out the successes.
total_steps: 4_800_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.999
n_step: 60
learning_starts: 4_000_000
learning_rate_final: 1e-4
ent_coef: 0.1
scale_observations: true
n_envs: 16
tau: 0.02
prioritized_replay: true
buffer_size: 4_800_000
