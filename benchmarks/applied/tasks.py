"""Eight applied tasks in plain Gymnasium. Each has natural units, and a rule that an engineer might write."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Task(gym.Env[np.ndarray, Any]):
    """One control between `low` and `high`. With `discrete`, it is one of `levels` evenly spaced values.

    Observations and rewards are multiplied by `unit`, and then get `shift` added.
    """

    low: float
    high: float
    levels: int
    horizon: int
    sensors: int

    def __init__(self, discrete: bool = False, unit: float = 1.0, shift: float = 0.0) -> None:
        self.discrete, self.unit, self.shift, self.t = discrete, unit, shift, 0
        self.observation_space = Box(-np.inf, np.inf, (self.sensors,))
        self.action_space = Discrete(self.levels) if discrete else Box(self.low, self.high, (1,))

    def begin(self) -> None:
        raise NotImplementedError

    def readings(self) -> list[float]:
        raise NotImplementedError

    def advance(self, control: float) -> float:
        """Returns the reward."""
        raise NotImplementedError

    def has_ended(self) -> bool:
        return False

    def rule(self, *readings: float) -> float:
        """The control for these readings."""
        raise NotImplementedError

    def follow_rule(self, observation: np.ndarray) -> Any:
        """The rule's action."""
        control = self.rule(*(observation - self.shift) / self.unit)
        control = min(max(control, self.low), self.high)
        level = round((control - self.low) / (self.high - self.low) * (self.levels - 1))
        return level if self.discrete else np.array([control], np.float32)

    def observe(self) -> np.ndarray:
        values = np.array(self.readings()) * self.unit + self.shift
        return values.astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), {}

    def step(self, action: Any) -> Step:
        if self.discrete:
            control = self.low + int(action) * (self.high - self.low) / (self.levels - 1)
        else:
            control = min(max(float(action[0]), self.low), self.high)
        reward = self.advance(control) * self.unit + self.shift
        self.t += 1
        return self.observe(), reward, self.has_ended(), self.t >= self.horizon, {}


class Battery(Task):
    """A home battery of 13.5 kWh, for a week of hours. The control is kW bought; the reward is EUR."""

    low, high, levels, horizon, sensors = -5.0, 5.0, 3, 168, 3

    def begin(self) -> None:
        self.charge, self.surprise = self.np_random.uniform(0.0, 13.5), 0.0

    def price(self, hour: int) -> float:
        """In EUR/MWh, with a peak in the morning and a higher one in the evening."""
        peaks = 50.0 * math.exp(-((hour - 8) ** 2) / 6) + 110.0 * math.exp(-((hour - 19) ** 2) / 8)
        return 70.0 + peaks + self.surprise

    def readings(self) -> list[float]:
        return [float(self.t % 24), self.price(self.t % 24), self.charge]

    def advance(self, control: float) -> float:
        stored = min(max(self.charge + control, 0.0), 13.5) - self.charge
        bought = stored / 0.95 if stored > 0 else stored * 0.95
        reward = -bought * self.price(self.t % 24) / 1000 - 0.005 * abs(stored)  # the second is wear
        self.charge += stored
        self.surprise = 0.8 * self.surprise + self.np_random.normal(0.0, 10.0)
        return reward

    def rule(self, *readings: float) -> float:
        _, price, _ = readings
        return 5.0 if price < 75 else -5.0 if price > 145 else 0.0


class Warehouse(Task):
    """Stock keeping for 90 days. The control is units ordered, which take two days; the reward is EUR."""

    low, high, levels, horizon, sensors = 0.0, 400.0, 9, 90, 4

    def begin(self) -> None:
        self.stock, self.due_tomorrow, self.due_later = self.np_random.uniform(50.0, 300.0), 100.0, 100.0

    def readings(self) -> list[float]:
        return [self.stock, self.due_tomorrow, self.due_later, float(self.t % 7)]

    def advance(self, control: float) -> float:
        demand = max(self.np_random.normal(160.0 if self.t % 7 >= 5 else 100.0, 30.0), 0.0)
        sold = min(self.stock, demand)
        left = self.stock - sold
        self.stock = min(left + self.due_tomorrow, 1000.0)  # what has no room is lost
        self.due_tomorrow, self.due_later = self.due_later, control
        return 12.0 * sold - 7.0 * control - 0.4 * left - 2.0 * (demand - sold)

    def rule(self, *readings: float) -> float:
        return 550.0 - sum(readings[:3])  # order up to a base stock


class LaneKeeping(Task):
    """A car, at ten steps a second. The control is the wheels' angle in degrees; leaving the lane ends it."""

    low, high, levels, horizon, sensors = -4.0, 4.0, 9, 200, 4

    def begin(self) -> None:
        self.offset, self.heading = self.np_random.uniform(-0.8, 0.8), self.np_random.uniform(-0.02, 0.02)
        self.curvature, self.speed = self.np_random.normal(0.0, 0.003), self.np_random.uniform(50.0, 90.0)

    def readings(self) -> list[float]:
        return [self.offset, self.heading, self.curvature, self.speed]  # m, rad, 1/m, km/h

    def advance(self, control: float) -> float:
        metres = self.speed / 36
        self.heading += metres * (math.tan(math.radians(control)) / 2.7 - self.curvature)
        self.offset += metres * math.sin(self.heading) + self.np_random.normal(0.0, 0.02)
        self.curvature = 0.98 * self.curvature + self.np_random.normal(0.0, 0.001)
        return metres * (1.0 - min(abs(self.offset), 1.8) / 1.8)

    def has_ended(self) -> bool:
        return abs(self.offset) > 1.8

    def rule(self, *readings: float) -> float:
        offset, heading, curvature, _ = readings
        return math.degrees(2.7 * (curvature - 0.04 * offset - 0.3 * heading))


class Heating(Task):
    """A house, for two days of quarter hours. The control is watts; energy and discomfort cost EUR."""

    low, high, levels, horizon, sensors = 0.0, 9000.0, 7, 192, 3

    def begin(self) -> None:
        self.indoors, self.weather = self.np_random.uniform(17.0, 23.0), self.np_random.uniform(-5.0, 10.0)

    def outdoors(self) -> float:
        return self.weather - 4.0 * math.cos(2 * math.pi * (self.t - 16) / 96)

    def readings(self) -> list[float]:
        return [self.indoors + 273.15, self.outdoors() + 273.15, self.t % 96 / 4]  # K, K, hour

    def advance(self, control: float) -> float:
        lost = 250.0 * (self.indoors - self.outdoors())
        self.indoors += (control - lost) * 900 / 8e6 + self.np_random.normal(0.0, 0.05)
        self.weather += self.np_random.normal(0.0, 0.1)
        wanted = 21.0 if 6 <= self.t % 96 / 4 < 22 else 17.0
        discomfort = max(wanted - self.indoors, 0.0) + max(self.indoors - 23.0, 0.0)
        return -0.12 * control / 4000 - 0.15 * discomfort

    def rule(self, *readings: float) -> float:
        indoors, outdoors, hour = readings
        wanted = 273.15 + (21.1 if 3 <= hour < 22 else 17.5)
        return 250.0 * (indoors - outdoors) + 5000.0 * (wanted - indoors)


class CallCentre(Task):
    """A day of ten-minute steps. The control is staff on duty; wages, waiting and changes cost EUR."""

    low, high, levels, horizon, sensors = 0.0, 40.0, 11, 144, 3

    def begin(self) -> None:
        self.waiting, self.staff, self.busy = 0.0, 8.0, self.np_random.uniform(0.7, 1.2)

    def calls_an_hour(self) -> float:
        return self.busy * (170.0 - 120.0 * math.cos(2 * math.pi * (self.t - 12) / 144))

    def readings(self) -> list[float]:
        return [self.waiting, self.calls_an_hour(), self.staff]

    def advance(self, control: float) -> float:
        arrived, served = (self.np_random.poisson(mean) for mean in (self.calls_an_hour() / 6, 2 * control))
        left = max(self.waiting + arrived - served, 0.0)
        cost = 4.0 * control + 3.0 * left + 0.5 * abs(control - self.staff)
        self.waiting, self.staff = 0.9 * left, control  # a tenth hang up
        return -cost

    def rule(self, *readings: float) -> float:
        waiting, calls_an_hour, _ = readings
        load = calls_an_hour / 12
        return load + 0.3 * math.sqrt(load) + waiting / 3


class Trading(Task):
    """A price that returns to a fair value, for 100 days. The control is shares held; the reward is USD."""

    low, high, levels, horizon, sensors = -500.0, 500.0, 3, 100, 3

    def begin(self) -> None:
        self.fair = self.np_random.uniform(95.0, 105.0)
        self.price, self.held = self.fair + self.np_random.normal(0.0, 2.0), 0.0

    def readings(self) -> list[float]:
        return [self.price, self.fair, self.held]

    def advance(self, control: float) -> float:
        change = 0.15 * (self.fair - self.price) + self.np_random.normal(0.0, 1.0)
        fee = 0.05 * abs(control - self.held)
        self.price, self.held = self.price + change, control
        self.fair += self.np_random.normal(0.0, 0.1)
        return control * change - fee

    def rule(self, *readings: float) -> float:
        price, fair, held = readings
        return 500.0 if price < fair - 0.5 else -500.0 if price > fair + 0.5 else held


class WaterTower(Task):
    """A town's supply, for three days of hours. The control is m³/h pumped; power and shortage cost EUR."""

    low, high, levels, horizon, sensors = 0.0, 600.0, 5, 72, 3

    def begin(self) -> None:
        self.water = self.np_random.uniform(500.0, 2500.0)

    def tariff(self) -> float:
        return 0.28 if 7 <= self.t % 24 < 22 else 0.12  # EUR/kWh

    def readings(self) -> list[float]:
        return [self.water, float(self.t % 24), self.tariff()]

    def advance(self, control: float) -> float:
        usual = 220.0 - 130.0 * math.cos(2 * math.pi * (self.t - 3) / 24)
        self.water += control - usual * self.np_random.uniform(0.7, 1.3)
        short = max(-self.water, 0.0)
        self.water = min(max(self.water, 0.0), 3000.0)  # the rest spills
        return -0.5 * control * self.tariff() - 2.0 * short

    def rule(self, *readings: float) -> float:
        water, _, tariff = readings
        return 3000.0 - water if tariff < 0.2 else 700.0 - water  # fill it at night, and keep a reserve


class Tickets(Task):
    """Selling 200 seats in 30 days. The control is the price in EUR; it ends when the last is sold."""

    low, high, levels, horizon, sensors = 40.0, 400.0, 10, 30, 3

    def begin(self) -> None:
        self.seats, self.interest = 200.0, self.np_random.uniform(20.0, 60.0)

    def readings(self) -> list[float]:
        return [self.seats, float(self.horizon - self.t), self.interest]

    def advance(self, control: float) -> float:
        sold = min(float(self.np_random.poisson(self.interest * math.exp(-control / 80))), self.seats)
        self.seats -= sold
        return control * sold

    def has_ended(self) -> bool:
        return self.seats == 0 or self.t >= self.horizon

    def rule(self, *readings: float) -> float:
        seats, days, interest = readings
        return max(80.0 * math.log(interest * days / max(seats, 1.0)), 80.0)  # to sell out on the last day


TUNED_ON = (Battery, Warehouse, LaneKeeping, CallCentre)
HELD_OUT = (Heating, Trading, WaterTower, Tickets)
