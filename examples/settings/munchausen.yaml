# Munchausen DQN (Vieillard et al., 2020). Add it to any of DQN's settings.
munchausen: true
