# SAC on gymnasium_robotics:FetchReach-v4, after `pip install gymnasium-robotics`.
her: true
total_steps: 15_000
net_arch: [64, 64]
gamma: 0.95
normalize_observations: true
