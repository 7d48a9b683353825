# SAC on gymnasium_robotics:FetchReach-v4. docs/results.md says what to install.
her: true
total_steps: 1500
learning_starts: 250
gradient_steps: 2
net_arch: [64, 64]
gamma: 0.95
normalize_observations: true
ent_coef_init: 1.0
normalize_rewards: false
