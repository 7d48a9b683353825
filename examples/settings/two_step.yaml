# QMIX or VDN on examples/teams.py:TwoStep. As in QMIX's paper, all actions are tried equally often throughout.
total_steps: 10_000
exploration_final_eps: 1
target_update_interval: 200
