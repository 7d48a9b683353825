"""Gymnasium's classic control tasks as compiled environments, with the same spaces, rules and limits.

Constants are folded in Python, since each operator costs time to compile and to run.
"""

import math

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor, ops

from msrl.blocks.bounds import clip
from msrl.blocks.envs.compiled import CompiledEnv

Transition = tuple[Tensor, Tensor, Tensor]
PI = math.pi
TURN = 2 * math.pi


def _box(high: list[float], low: list[float] | None = None) -> Box:
    upper = np.array(high, np.float32)
    return Box(-upper if low is None else np.array(low, np.float32), upper)


def _wrap(angle: Tensor) -> Tensor:
    """The same angle between -pi and pi."""
    return angle - TURN * ops.floor(angle * (1 / TURN) + 0.5)


class CartPole(CompiledEnv):
    """Balance a pole on a cart. The state is position, velocity, angle and angular velocity."""

    state_size = 4

    def __init__(self, max_episode_steps: int = 500) -> None:
        super().__init__()
        self.max_episode_steps = max_episode_steps
        self.max_angle = math.radians(12)
        # With one axis: the GPU plugin warns of each operand of `addcmul` that has none.
        self.inertia, self.minus = Tensor([2 / 3], ms.float32), Tensor([-1], ms.float32)
        self.lever, self.recoil = Tensor([0.05 / 1.1], ms.float32), Tensor([-0.05 / 1.1], ms.float32)
        self.one, self.seconds = Tensor([1], ms.float32), Tensor([0.02], ms.float32)
        self.left, self.swing = Tensor([-10 / 1.1], ms.float32), Tensor([20 / 1.1], ms.float32)
        self.limits = Tensor([2.4, np.inf, self.max_angle, np.inf], ms.float32)
        self.observation_space = _box([4.8, np.inf, 2 * self.max_angle, np.inf])
        self.action_space = Discrete(2)

    def initial_state(self, uniform: Tensor) -> Tensor:
        return uniform * 0.1 - 0.05

    def transition(self, state: Tensor, action: Tensor) -> Transition:
        _, velocity, angle, spin = ops.unstack(state, 1)
        sin, cos = ops.sin(angle), ops.cos(angle)
        # The cart has mass 1, the pole mass 0.1 and half-length 0.5, and the force is -10 or 10.
        # addcmul(a, b, c, k) is a + k * b * c, in one operator.
        force = ops.addcmul(self.left, action.astype(ms.float32), self.swing, self.one)
        push = ops.addcmul(force, spin * spin, sin, self.lever)
        inertia = ops.addcmul(self.inertia, cos, cos, self.recoil)
        spin_rate = ops.addcmul(9.8 * sin, cos, push, self.minus) / inertia
        acceleration = ops.addcmul(push, spin_rate, cos, self.recoil)
        rates = ops.stack((velocity, acceleration, spin, spin_rate), 1)
        state = ops.addcmul(state, rates, self.seconds, self.one)
        return state, ops.ones_like(angle), (ops.abs(state) > self.limits).any(1)


class Pendulum(CompiledEnv):
    """Swing a pendulum up and hold it. The state is the angle from upright and the angular velocity."""

    state_size = 2
    max_episode_steps = 200

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = _box([1, 1, 8])
        self.action_space = _box([2])
        self.start_range = Tensor([TURN, 2], ms.float32)

    def initial_state(self, uniform: Tensor) -> Tensor:
        return (uniform - 0.5) * self.start_range

    def transition(self, state: Tensor, action: Tensor) -> Transition:
        angle, spin = ops.unstack(state, 1)
        torque = clip(action.reshape((-1,)), -2.0, 2.0)
        reward = -0.1 * spin * spin - 0.001 * torque * torque - angle * angle
        spin = clip(spin + 0.75 * ops.sin(angle) + 0.15 * torque, -8.0, 8.0)
        # The angle is kept wrapped: the reward needs it so, and float32 keeps its precision.
        state = ops.stack((_wrap(angle + 0.05 * spin), spin), 1)
        return state, reward, ops.zeros_like(spin).astype(ms.bool_)

    def observation(self, state: Tensor) -> Tensor:
        angle, spin = ops.unstack(state, 1)
        return ops.stack((ops.cos(angle), ops.sin(angle), spin), 1)


class MountainCar(CompiledEnv):
    """Rock a weak car out of a valley. The state is position and velocity."""

    state_size = 2
    max_episode_steps = 200
    goal = 0.5

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = _box([0.6, 0.07], low=[-1.2, -0.07])
        self.action_space = Discrete(3)
        self.start_range = Tensor([0.2, 0], ms.float32)
        self.start_low = Tensor([-0.6, 0], ms.float32)

    def initial_state(self, uniform: Tensor) -> Tensor:
        return uniform * self.start_range + self.start_low

    def drive(self, state: Tensor, thrust: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and whether it is at the goal."""
        position, velocity = ops.unstack(state, 1)
        velocity = clip(velocity + thrust - 0.0025 * ops.cos(3.0 * position), -0.07, 0.07)
        position = clip(position + velocity, -1.2, 0.6)
        velocity = ops.select(position <= -1.2, ops.maximum(velocity, 0.0), velocity)
        return ops.stack((position, velocity), 1), ops.logical_and(position >= self.goal, velocity >= 0.0)

    def transition(self, state: Tensor, action: Tensor) -> Transition:
        thrust = (action.astype(ms.float32) - 1.0) * 0.001
        state, arrived = self.drive(state, thrust)
        return state, -ops.ones_like(thrust), arrived


class MountainCarContinuous(MountainCar):
    """MountainCar with a throttle, which costs fuel."""

    max_episode_steps = 999
    goal = 0.45

    def __init__(self) -> None:
        super().__init__()
        self.action_space = _box([1])

    def transition(self, state: Tensor, action: Tensor) -> Transition:
        throttle = action.reshape((-1,))
        state, arrived = self.drive(state, clip(throttle, -1.0, 1.0) * 0.0015)
        return state, 100.0 * arrived.astype(ms.float32) - 0.1 * throttle * throttle, arrived


class Acrobot(CompiledEnv):
    """Swing two links above a line by a torque at their joint. The state is two angles and their rates."""

    state_size = 4
    max_episode_steps = 500

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = _box([1, 1, 1, 1, 4 * PI, 9 * PI])
        self.action_space = Discrete(3)

    def initial_state(self, uniform: Tensor) -> Tensor:
        return uniform * 0.2 - 0.1

    def rates(self, state: Tensor, torque: Tensor) -> Tensor:
        """The state's derivative, for links of unit mass, length and moment of inertia."""
        shoulder, elbow, shoulder_spin, elbow_spin = ops.unstack(state, 1)
        cos, half_sin = ops.cos(elbow), 0.5 * ops.sin(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer_weight = 4.9 * ops.sin(shoulder + elbow)
        coriolis = half_sin * elbow_spin * (elbow_spin + 2.0 * shoulder_spin)
        shoulder_force = coriolis - 14.7 * ops.sin(shoulder) - outer_weight
        elbow_force = torque - half_sin * shoulder_spin * shoulder_spin - outer_weight
        ratio = coupling / inertia
        elbow_rate = (elbow_force - ratio * shoulder_force) / (1.25 - ratio * coupling)
        shoulder_rate = shoulder_force / inertia - ratio * elbow_rate
        return ops.stack((shoulder_spin, elbow_spin, shoulder_rate, elbow_rate), 1)

    def transition(self, state: Tensor, action: Tensor) -> Transition:
        torque = action.astype(ms.float32) - 1.0
        # One Runge-Kutta step of 0.2 s.
        k1 = self.rates(state, torque)
        k2 = self.rates(state + 0.1 * k1, torque)
        k3 = self.rates(state + 0.1 * k2, torque)
        k4 = self.rates(state + 0.2 * k3, torque)
        state = state + (0.2 / 6) * (k1 + 2.0 * (k2 + k3) + k4)
        shoulder, elbow, shoulder_spin, elbow_spin = ops.unstack(state, 1)
        above = ops.cos(shoulder) + ops.cos(shoulder + elbow) < -1.0
        spins = (clip(shoulder_spin, -4 * PI, 4 * PI), clip(elbow_spin, -9 * PI, 9 * PI))
        return ops.stack((_wrap(shoulder), _wrap(elbow)) + spins, 1), above.astype(ms.float32) - 1.0, above

    def observation(self, state: Tensor) -> Tensor:
        shoulder, elbow, shoulder_spin, elbow_spin = ops.unstack(state, 1)
        angles = (ops.cos(shoulder), ops.sin(shoulder), ops.cos(elbow), ops.sin(elbow))
        return ops.stack(angles + (shoulder_spin, elbow_spin), 1)


BY_ID = {
    "CartPole-v0": lambda: CartPole(max_episode_steps=200),
    "CartPole-v1": CartPole,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
#: What each stands in for: the entry point within `gymnasium.envs.classic_control`, and the time limit.
REGISTERED = {
    "CartPole-v0": ("cartpole:CartPoleEnv", 200),
    "CartPole-v1": ("cartpole:CartPoleEnv", 500),
    "Acrobot-v1": ("acrobot:AcrobotEnv", 500),
    "MountainCar-v0": ("mountain_car:MountainCarEnv", 200),
    "MountainCarContinuous-v0": ("continuous_mountain_car:Continuous_MountainCarEnv", 999),
    "Pendulum-v1": ("pendulum:PendulumEnv", 200),
}
