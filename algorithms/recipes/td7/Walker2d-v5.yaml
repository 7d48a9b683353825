# HalfCheetah's recipe. A walker falls in some episodes, so the policy whose worst episode was best is kept.
total_steps: 280_000
net_arch: [128, 128]
embedding_dim: 128
buffer_size: 280_000
learning_starts: 10_000
learning_rate: 6e-4
policy_checkpoints: true
checkpoint_episodes: 3
checkpoint_episodes_from: 200_000
