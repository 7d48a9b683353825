"""An actor and a critic that remember, for tasks where one observation does not tell the state."""

from typing import Any, Literal

from mindspore import Tensor, ops
from pydantic import Field, model_validator

from msrl.algorithms.actor_critic import ActorCriticPolicy
from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import apply_mask
from msrl.blocks.policy import Fields, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.recurrent import RecurrentNetwork, state_size
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count, Settings
from msrl.errors import UsageError

USUAL_LENGTH, _SHORT = 32, 8


class MemorySettings(Settings):
    """What both families have."""

    recurrent: Literal["lstm", "gru"] | None = Field(
        None, description="lstm or gru gives the policy a memory"
    )
    lstm_hidden_size: Count = Field(64, ge=1, le=4096, description="Units of that LSTM or GRU")
    sequence_length: Count | None = Field(
        None, ge=1, description="Steps that its gradient goes back through; none: up to 32"
    )

    @model_validator(mode="after")
    def _sequences_need_a_memory(self) -> Any:
        if self.sequence_length and not self.recurrent:
            raise ValueError("sequence_length is for a recurrent policy: set recurrent to lstm or gru")
        return self


class RecurrentSettings(MemorySettings):
    """For a table that has `n_steps`."""

    def steps_in_sequence(self: Any) -> int:
        """1 without a memory."""
        if not self.recurrent:
            return 1
        most = min(USUAL_LENGTH, getattr(self, "batch_size", self.n_steps))
        return self.sequence_length or max(n for n in range(1, most + 1) if self.n_steps % n == 0)

    @model_validator(mode="after")
    def _sequences_fit(self: Any) -> Any:
        if not self.recurrent:
            return self
        length, batch_size = self.steps_in_sequence(), getattr(self, "batch_size", self.n_steps)
        if self.use_sde:
            raise ValueError("use_sde does not go with recurrent: turn one off")
        if self.n_steps % length:
            raise ValueError(f"sequence_length should divide n_steps={self.n_steps}")
        if length > batch_size:
            raise ValueError(f"sequence_length should be at most batch_size={batch_size}")
        if not self.sequence_length and length < min(_SHORT, self.n_steps, batch_size):
            raise ValueError(
                f"n_steps={self.n_steps} would be cut into sequences of only {length}: "
                f"make it a multiple of {_SHORT}, or set sequence_length"
            )
        return self


@ops.constexpr  # MindSpore's exporters cannot read a `raise` of our own errors
def refuse_without_state() -> None:
    raise UsageError(
        "A recurrent policy needs its state as well as the observation. To act, call agent.begin_episode(). "
        "In a learner, call policy.replay(batch)."
    )


def refuse_late_resets(setup: Setup) -> None:
    if setup.resets_late:
        raise UsageError(
            "A recurrent policy cannot follow a vector that spends a step on each reset. Give the vector "
            "another autoreset_mode, or pass a single environment and set n_envs."
        )


class RecurrentPolicy(ActorCriticPolicy):
    """Its methods take a state beside the observation: the actor's, then the critic's."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.recurrent_state_size = self.actor.state_size + self.critic.state_size
        self.sequence_length = setup.settings.steps_in_sequence()

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        size = 2 * state_size(setup.settings.recurrent, setup.settings.lstm_hidden_size)
        return StepField("state", (size,)), StepField("begins_episode", (), bool, "trainer")

    def exploring_state(self, setup: Setup) -> PolicyState:
        refuse_late_resets(setup)
        return super().exploring_state(setup)

    def _networks(self, setup: Setup) -> tuple[RecurrentNetwork, RecurrentNetwork, bool]:
        actor = setup.recurrent_network("policy", self.distribution.size, gain=0.01)
        shares = setup.settings.share_features_extractor and actor.encoder.images is not None
        return actor, setup.recurrent_network("critic", 1, shared=actor.encoder if shares else None), shares

    def _seen(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        actor, critic, obs = self.actor.encoder, self.critic.encoder, self._normalized(obs)
        if not self.shares_images:
            return actor(obs), critic(obs)
        features = actor.features(obs)
        return actor.from_features(features), critic.from_features(features)

    def step(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The logits or means [B, size], the value [B] and the next state."""
        if state is None:
            refuse_without_state()
        seen, states = self._seen(obs), ops.split(state, self.actor.state_size, 1)
        head, of_actor = self.actor(seen[0], states[0])
        value, of_critic = self.critic(seen[1], states[1])
        return apply_mask(head, obs, self.mask_size), value.reshape(-1), ops.concat((of_actor, of_critic), 1)

    def replay(self, batch: Fields) -> tuple[Tensor, Tensor]:
        """The heads and values of a batch of sequences, each begun in its stored state."""
        obs, first = batch["obs"], batch["begins_episode"]
        starts = batch["state"][: obs.shape[0] // self.sequence_length]
        seen, states = self._seen(obs), ops.split(starts, self.actor.state_size, 1)
        head = apply_mask(self.actor.over_time(seen[0], first, states[0]), obs, self.mask_size)
        return head, self.critic.over_time(seen[1], first, states[1]).reshape(-1)

    def head(self, obs: Tensor, state: Tensor | None = None) -> Tensor:
        return self.step(obs, state)[0]

    def value(self, obs: Tensor, state: Tensor | None = None) -> Tensor:
        return self.step(obs, state)[1]

    def head_and_value(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.step(obs, state)[:2]

    def explore(
        self, obs: Tensor, random: RandomStream, settings: Fields, state: Tensor | None = None
    ) -> Fields:
        head, value, next_state = self.step(obs, state)
        choice = self._choice(head, value, self.distribution.sample(head, random))
        return choice | {"state": state, "next_state": next_state}

    def act_greedily(self, obs: Tensor, state: Tensor | None = None) -> Fields:
        head, _, next_state = self.step(obs, state)
        return {"action": self.distribution.mode(head), "next_state": next_state}

    def outputs(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, ...]:
        """One tensor for each of `output_names`, and then the next state."""
        head, value, next_state = self.step(obs, state)
        more = () if self.continuous else (self.distribution.probabilities(head),)
        return (self.to_env(self.distribution.mode(head)), value) + more + (next_state,)

    def construct(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The greedy action in the environment's units, and the next state."""
        head, _, next_state = self.step(obs, state)
        return self.to_env(self.distribution.mode(head)), next_state


def recurrent_variant(policy_class: type, plain: type, recurrent: type) -> type:
    """A subclass's own methods would lack the state, so one cannot simply be given a memory."""
    if policy_class is plain:
        return recurrent
    if not issubclass(policy_class, recurrent):
        raise UsageError(f"With recurrent, {policy_class.__name__} must derive from {recurrent.__name__}.")
    return policy_class
