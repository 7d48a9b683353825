"""An Agent for each built-in algorithm."""

from msrl.agent.agent import Agent


class A2CAgent(Agent):
    """Advantage actor-critic, for any actions."""

    algorithm = "A2C"


class C51Agent(Agent):
    """Categorical DQN, for discrete actions."""

    algorithm = "C51"


class DDPGAgent(Agent):
    """Deep deterministic policy gradient, for bounded continuous actions."""

    algorithm = "DDPG"


class DQNAgent(Agent):
    """Deep Q-learning, for discrete actions."""

    algorithm = "DQN"


class PGAgent(Agent):
    """Policy gradient on Monte Carlo returns, for discrete or continuous actions."""

    algorithm = "PG"


class PPOAgent(Agent):
    """Proximal policy optimisation, for any actions."""

    algorithm = "PPO"


class PPOOffPolicyAgent(Agent):
    """PPO's clipped loss on replayed transitions."""

    algorithm = "PPOOffPolicy"


class SACAgent(Agent):
    """Soft actor-critic, for bounded continuous actions."""

    algorithm = "SAC"


class SQLAgent(Agent):
    """Soft Q-learning, for discrete actions."""

    algorithm = "SQL"


class TD3Agent(Agent):
    """Twin delayed DDPG, for bounded continuous actions."""

    algorithm = "TD3"


class BCAgent(Agent):
    """Behaviour cloning from `dataset`, for any actions."""

    algorithm = "BC"


class CQLAgent(Agent):
    """Conservative Q-learning from `dataset`, for discrete or bounded continuous actions."""

    algorithm = "CQL"


class IQLAgent(Agent):
    """Implicit Q-learning from `dataset`, for continuous actions."""

    algorithm = "IQL"


PPOF = PPOAgent
