# Noise that is new at each step seldom finds the goal. This drifts, and so pushes one way for a while.
total_steps: 300_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.995
n_step: 10
learning_rate_final: 1e-4
noise_type: ornstein-uhlenbeck
action_noise: 0.5
scale_observations: true
n_envs: 4
tau: 0.02
buffer_size: 300_000
