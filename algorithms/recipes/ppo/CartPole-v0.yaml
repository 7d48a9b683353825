total_steps: 98_304
n_steps: 32
batch_size: 256
n_epochs: 20
gamma: 0.98
gae_lambda: 0.8
learning_rate: 1e-3
learning_rate_final: 1e-5
