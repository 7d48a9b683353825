# Noise this wide pushes at full force either way, which is what finds the goal.
total_steps: 800_000
net_arch: [64, 64]
batch_size: 128
gamma: 0.995
n_step: 20
learning_rate_final: 1e-4
action_noise: 4
action_noise_final: 0
scale_observations: true
n_envs: 16
tau: 0.02
buffer_size: 200_000
