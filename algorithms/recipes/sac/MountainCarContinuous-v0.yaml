# Noise that is new at each step never finds the goal. This pushes one way for a while.
total_steps: 50_000
net_arch: [64, 64]
batch_size: 256
gamma: 0.999
n_step: 5
learning_starts: 10_000
learning_rate_final: 1e-4
ent_coef: 0.01
scale_observations: true
tau: 0.01
use_sde: true
use_sde_at_warmup: true
sde_sample_freq: 64
log_std_init: 0.5
normalize_observations: false
normalize_rewards: false
