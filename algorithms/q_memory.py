"""Q-learning with a memory (Hausknecht and Stone, 2015), on replayed sequences."""

from typing import Any

from mindspore import Tensor, ops
from pydantic import Field, model_validator

from msrl.algorithms.parts import Setup
from msrl.algorithms.q_policy import QPolicy
from msrl.algorithms.recurrent import USUAL_LENGTH, MemorySettings, refuse_late_resets, refuse_without_state
from msrl.blocks.buffers.sequences import Sequences
from msrl.blocks.distributions import apply_mask, best
from msrl.blocks.policy import Fields, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.recurrent import state_size
from msrl.blocks.schema import StepField
from msrl.blocks.settings import Count


class QMemorySettings(MemorySettings):
    """For a table of OffPolicySettings."""

    burn_in: Count = Field(8, ge=0, le=1024, description="Earlier steps that refresh the stored memory")

    def steps_in_sequence(self: Any) -> int:
        return self.sequence_length or min(USUAL_LENGTH, self.batch_size)

    @model_validator(mode="after")
    def _sequences_fit(self: Any) -> Any:
        if not self.recurrent:
            return self
        for name in ("prioritized_replay", "her", "dataset"):
            if getattr(self, name, None):
                raise ValueError(f"{name} does not go with recurrent, which replays sequences: turn one off")
        if self.steps_in_sequence() > self.batch_size:
            raise ValueError(f"sequence_length should be at most batch_size={self.batch_size}")
        if self.buffer_size < (least := (self.burn_in + self.steps_in_sequence()) * self.n_envs):
            raise ValueError(f"buffer_size should be at least {least:,}, for a sequence of each environment")
        return self


class RecurrentQPolicy(QPolicy):
    """To act, it takes a state beside the observation. To learn, it takes a batch's Sequences."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.normalizer, self.burn_in = setup.normalizer(), setup.settings.burn_in
        self.recurrent_state_size = self.net.state_size

    def _network(self, setup: Setup, outputs: int) -> Any:
        return setup.recurrent_network("policy", outputs)

    @classmethod
    def step_fields(cls, setup: Setup) -> tuple[StepField, ...]:
        return (StepField("state", (state_size(setup.settings.recurrent, setup.settings.lstm_hidden_size),)),)

    def exploring_state(self, setup: Setup) -> PolicyState:
        refuse_late_resets(setup)
        return super().exploring_state(setup)

    def _seen(self, obs: Tensor) -> Tensor:
        return self.net.encoder(obs if self.normalizer is None else self.normalizer(obs))

    def step(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The action values [B, A] and the next state."""
        if state is None:
            refuse_without_state()
        out, next_state = self.net(self._seen(obs), state)
        return apply_mask(self._of_outputs(out), obs, self.mask_size), next_state

    def per_action(self, steps: Sequences) -> Tensor:
        if not isinstance(steps, Sequences):
            refuse_without_state()
        state, early = steps.state, self.burn_in * steps.state.shape[0]
        if early:
            burnt = self.net.states(self._seen(steps.history[:early]), steps.first[:early], state)
            state = ops.stop_gradient(burnt[-state.shape[0] :])
        states = self.net.states(self._seen(steps.history[early:]), steps.first[early:], state)
        if steps.follows is None:
            return self._of_outputs(self.net.outputs(states))
        before = ops.gather(states, steps.follows, 0)
        before = before if steps.joins is None else before * (1.0 - steps.joins).reshape(-1, 1)
        return self._of_outputs(self.net(self._seen(steps.obs), before)[0])

    def q_values(self, steps: Sequences) -> Tensor:
        return apply_mask(self.per_action(steps), steps.obs, self.mask_size)

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, state: Any = None) -> Fields:
        return super().warm_up(obs, random, settings) | {
            "state": state,
            "next_state": self.step(obs, state)[1],
        }

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields, state: Any = None) -> Fields:
        at_random = random.uniform(obs.shape[:1]) < settings["epsilon"]
        any_action, (q, next_state) = super().warm_up(obs, random, settings)["action"], self.step(obs, state)
        return {
            "action": ops.select(at_random, any_action, best(q)),
            "state": state,
            "next_state": next_state,
        }

    def act_greedily(self, obs: Tensor, state: Tensor | None = None) -> Fields:
        q, next_state = self.step(obs, state)
        return {"action": best(q), "next_state": next_state}

    def outputs(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, ...]:
        """One tensor for each of `output_names`, and then the next state."""
        q, next_state = self.step(obs, state)
        return best(q), ops.amax(q, 1), q, next_state

    def construct(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The greedy action, and the next state."""
        q, next_state = self.step(obs, state)
        return best(q), next_state
