# SAC on gymnasium_robotics:FetchReach-v4. docs/results.md says what to install.
her: true
total_steps: 15_000
net_arch: [64, 64]
gamma: 0.95
normalize_observations: true
