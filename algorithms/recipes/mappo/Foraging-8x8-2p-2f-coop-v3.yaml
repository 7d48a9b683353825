total_steps: 1_280_000
reported_return: sum
gamma: 0.9
net_arch: [128, 128]
activation: relu
n_epochs: 10
batch_size: 256
learning_rate: 1.5e-3
learning_rate_final: 0
