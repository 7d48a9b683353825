"""The MSRL handler, which holds the parts of a run, and the Actor that chooses by phase."""

from typing import Any

from mindspore import Tensor, nn

from msrl.blocks.commander import Commander
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.policy import Fields, Policy, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.schema import Schema, check_fields
from msrl.blocks.state import borrow

INIT = 1  # filling the buffer, before learning starts
COLLECT = 2  # exploring
EVAL = 3  # acting greedily, with no change to any state


class Actor(nn.Cell):
    """Asks a policy for the kind of action that a phase needs. Returns a dict with at least "action"."""

    def __init__(self, policy: Policy, commander: Commander, random: RandomStream, schema: Schema) -> None:
        super().__init__()
        self.policy = policy
        self.commander = commander
        self.random = random
        self.fields = schema.filled_by("policy")

    def construct(self, phase: int, obs: Tensor, *state: Tensor) -> Fields:
        """`state` has the tensors of a `PolicyState`."""
        if phase == EVAL:
            return self.policy.act_greedily(obs, *state)
        method = "warm_up" if phase == INIT else "explore"
        choice = getattr(self.policy, method)(obs, self.random, self.commander(), *state)
        check_fields(choice, self.fields, obs.shape[0], f"{type(self.policy).__name__}.{method}")
        return {"next_state": state[0]} | choice if state else choice


class MSRL(nn.Cell):
    """A run's environments, actor, learner and buffer. A Trainer gives only the parts that it uses.

    The actor is a Cell called with a phase and the arguments of `agent_act`; the learner is one called with
    the arguments of `agent_learn`. `policy_state` is for its policy in `env`. `settings`, `seed` and
    `schema` are what the parts were made with.
    """

    def __init__(
        self,
        *,
        env: EnvBatch | None = None,
        eval_env: EnvBatch | None = None,
        actor: nn.Cell | None = None,
        learner: nn.Cell | None = None,
        buffer: nn.Cell | None = None,
        settings: Any = None,
        seed: int = 0,
        schema: Schema | None = None,
        policy_state: PolicyState | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.seed = seed
        self.schema = schema
        borrow(self, policy_state=policy_state or PolicyState())  # the collector has it in checkpoints
        self.env: Any = env
        self.eval_env: Any = eval_env
        self.actor: Any = actor
        self.learner: Any = learner
        # State is named by its first path. This one stays in a run that is saved without its buffer.
        self.statistics: Any = getattr(buffer, "statistics", None)
        self.buffer: Any = buffer

    def agent_act(self, phase: int, *inputs: Any) -> Any:
        """What the actor chooses in `phase`: INIT, COLLECT or EVAL."""
        return self.actor(phase, *inputs)

    def agent_learn(self, *inputs: Any) -> Any:
        """One update of the learner."""
        return self.learner(*inputs)

    def replay_buffer_insert(self, transition: Fields) -> None:
        """Store one step of every environment."""
        self.buffer.add(transition)

    def replay_buffer_sample(self) -> Fields:
        """A batch from the buffer."""
        return self.buffer.sample()

    def close(self) -> None:
        """Release the environments."""
        for env in (self.env, self.eval_env):
            if env is not None:
                env.close()
