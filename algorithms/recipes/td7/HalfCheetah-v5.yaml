# Half the paper's width, at a quarter of its cost.
total_steps: 300_000
net_arch: [128, 128]
embedding_dim: 128
buffer_size: 300_000
learning_starts: 10_000
learning_rate: 6e-4
