# DroQ (Hiraoka et al., 2022): SAC for few, costly steps. Add it to the settings of a new run.
train_freq: 1
gradient_steps: 20
policy_delay: 20
critic_layer_norm: true
critic_dropout_rate: 0.01
target_dropout: true
