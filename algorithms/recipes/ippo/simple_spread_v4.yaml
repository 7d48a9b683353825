total_steps: 614_400
gamma: 0.9
gae_lambda: 0.8
n_epochs: 10
batch_size: 256
learning_rate: 1.5e-3
learning_rate_final: 2e-4
