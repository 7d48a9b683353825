# msrl sweep PPO CartPole-v1 --space examples/sweep.yaml --seeds 3 --samples 3
#
# Each point of the grid is tried with each random draw: here 2 x 3 configurations.
n_epochs: {grid: [4, 20]}
learning_rate: {log_uniform: [1e-5, 1e-2]}
gae_lambda: {uniform: [0.8, 1.0]}
net_arch: {choice: [[32], [64, 64]]}

# A plain value holds for every run. What is not named comes from the recipe.
total_steps: 32_768
