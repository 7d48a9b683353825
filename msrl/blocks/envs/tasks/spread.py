"""Cooperative navigation (Lowe et al., 2017), by the rules of mpe2's simple_spread_v4."""

from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor, ops

from msrl.blocks.bounds import clip
from msrl.blocks.envs.compiled import CompiledEnv, State

_SECONDS, _DAMPING, _THRUST = 0.1, 0.25, 5.0
_DIAMETER, _STIFFNESS, _MARGIN = 0.3, 100.0, 1e-3  # of the agents' contacts
_DIRECTIONS = [[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]]
_PICTURE = 256


def _lengths(vectors: Tensor) -> Tensor:
    return ops.sqrt(ops.square(vectors).sum(-1))


class Spread(CompiledEnv):
    """N agents are to cover N landmarks, without bumping into each other. The arguments are mpe2's."""

    render_fps = 10

    def __init__(
        self, N: int = 3, local_ratio: float = 0.5, max_cycles: int = 25, continuous_actions: bool = False
    ) -> None:
        super().__init__()
        if N < 2:
            raise ValueError(f"Spread needs at least 2 agents, not {N}.")
        self.count, self.local_ratio, self.max_episode_steps = N, local_ratio, max_cycles
        self.possible_agents = [f"agent_{number}" for number in range(N)]
        self.observation_space, self.state_space = (Box(-np.inf, np.inf, (6 * N * k,)) for k in (1, N))
        self.action_space = Box(0, 1, (5,)) if continuous_actions else Discrete(5)
        self.state_fields = dict.fromkeys(("position", "velocity", "landmarks"), (np.float32, (N, 2)))
        self.reset_noise_size = 4 * N
        self.pushes = Tensor(_THRUST * np.array(_DIRECTIONS), ms.float32)
        self.others = Tensor([[k for k in range(N) if k != own] for own in range(N)], ms.int32)

    def initial_state(self, uniform: Tensor) -> State:
        position, landmarks = ops.unstack((2.0 * uniform - 1.0).reshape(-1, 2, self.count, 2), 1)
        return {"position": position, "velocity": ops.zeros_like(position), "landmarks": landmarks}

    def _to_others(self, position: Tensor) -> Tensor:
        """[n, agent, other agent, 2]"""
        return ops.gather(position, self.others, 1) - position.expand_dims(2)

    def _to_landmarks(self, state: State) -> Tensor:
        return state["landmarks"].expand_dims(1) - state["position"].expand_dims(2)

    def _contact_force(self, position: Tensor) -> Tensor:
        apart = self._to_others(position)
        distance = _lengths(apart)
        depth = (_DIAMETER - distance) / _MARGIN
        overlap = _MARGIN * (ops.relu(depth) + ops.log1p(ops.exp(-ops.abs(depth))))
        return -(apart * (_STIFFNESS * overlap / ops.maximum(distance, 1e-12)).expand_dims(3)).sum(2)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        if isinstance(self.action_space, Box):
            push = ops.matmul(clip(action, 0.0, 1.0).reshape(-1, 5), self.pushes).reshape(-1, self.count, 2)
        else:
            push = ops.gather(self.pushes, action, 0)
        force, velocity = push + self._contact_force(state["position"]), state["velocity"]
        state["position"] = state["position"] + _SECONDS * velocity
        state["velocity"] = (1.0 - _DAMPING) * velocity + _SECONDS * force

        uncovered = ops.amin(_lengths(self._to_landmarks(state)), 1).sum(1).reshape(-1, 1)
        bumps = (_lengths(self._to_others(state["position"])) < _DIAMETER).astype(ms.float32).sum(2)
        reward = -(1.0 - self.local_ratio) * uncovered - self.local_ratio * bumps
        return state, reward, ops.zeros(action.shape[:1], ms.bool_)

    def observation(self, state: State) -> Tensor:
        rows = (state["position"].shape[0], self.count, -1)
        landmarks, others = self._to_landmarks(state), self._to_others(state["position"]).reshape(rows)
        silence = ops.zeros_like(others)  # where other tasks of this world have the others' messages
        return ops.concat((state["velocity"], state["position"], landmarks.reshape(rows), others, silence), 2)

    def global_state(self, state: State) -> Tensor:
        return self.observation(state).reshape(-1, 6 * self.count**2)

    def render(self, state: Any) -> np.ndarray:
        y, x = np.mgrid[1.5 : -1.5 : _PICTURE * 1j, -1.5 : 1.5 : _PICTURE * 1j]
        picture = np.full((_PICTURE, _PICTURE, 3), 255, np.uint8)
        for key, radius, colour in (
            ("position", _DIAMETER / 2, (90, 90, 215)),
            ("landmarks", 0.05, (64,) * 3),
        ):
            for centre in state[key]:
                picture[np.hypot(x - centre[0], y - centre[1]) < radius] = colour
        return picture
