"""The floating-point operations in a workload's matrix products, for one environment step."""

from itertools import pairwise

from benchmarks.speed.workloads import Workload

# The width of an observation, and the number of actions or of their dimensions.
SIZES = {
    "CartPole-v1": (4, 2),
    "Pendulum-v1": (3, 1),
    "LunarLander-v3": (8, 4),
    "HalfCheetah-v5": (17, 6),
    "PongNoFrameskip-v4": (64 * 7 * 7, 6),  # after the convolutions
}
# For each layer of the Nature CNN: its pixels, its filters and the numbers in a window.
CONVOLUTIONS = [2 * 20 * 20 * 32 * 256, 2 * 9 * 9 * 64 * 512, 2 * 7 * 7 * 64 * 576]


def layers(*widths: int) -> list[int]:
    return [2 * inputs * outputs for inputs, outputs in pairwise(widths)]


def learning(network: list[int]) -> int:
    """Forward, the gradients of the weights, and those of each layer's input but the first."""
    return 3 * sum(network) - network[0]


def operations(workload: Workload) -> float:
    if workload.algorithm == "MAPPO":  # three agents with ids. A critic sees the state and who is there too.
        s = workload.settings
        networks = [layers(width, *s["net_arch"], outputs) for width, outputs in ((21, 5), (78, 1))]
        return 3 * sum(sum(each) + s["n_epochs"] * learning(each) for each in networks)
    s, (width, actions) = workload.settings, SIZES[workload.env]
    images = CONVOLUTIONS if "Pong" in workload.env else []
    if workload.algorithm == "DQN":
        q = images + layers(width, *s["net_arch"], actions)
        return sum(q) + s["batch_size"] * (sum(q) + learning(q)) / s["train_freq"]
    if workload.algorithm == "PPO":
        if s.get("share_features_extractor"):
            networks = [images + layers(width, *s["net_arch"], actions + 1)]
        elif s.get("recurrent"):
            size = s["lstm_hidden_size"]
            gates = layers(width, 4 * size) + layers(size, 4 * size)
            networks = [gates + layers(size, *s["net_arch"], outputs) for outputs in (actions, 1)]
        else:
            networks = [images + layers(width, *s["net_arch"], outputs) for outputs in (actions, 1)]
        return sum(sum(each) + s["n_epochs"] * learning(each) for each in networks)
    if workload.algorithm == "IQL":
        actor, value = (layers(width, *s["net_arch"], outputs) for outputs in (actions, 1))
        critic = layers(width + actions, *s["net_arch"], 1)
        return s["batch_size"] * (
            learning(actor) + learning(value) + sum(value) + 2 * (learning(critic) + sum(critic))
        )
    actor = layers(width, *s["net_arch"], 2 * actions)
    critic = layers(width + actions, *s["net_arch"], s.get("n_quantiles", 1))
    if workload.algorithm == "CrossQ":  # each critic learns on the present pairs and the next ones
        of_actor = (learning(actor) + 4 * sum(critic)) / s["policy_delay"]
        return sum(actor) + s["batch_size"] * (sum(actor) + 4 * learning(critic) + of_actor)
    # Each critic gives a target, learns, and passes the actor's loss forward and back.
    return sum(actor) + s["batch_size"] * (
        sum(actor) + learning(actor) + 2 * (3 * sum(critic) + learning(critic))
    )
