"""An algorithm that msrl does not have, written outside the package: Expected SARSA with replay.

It is Q-learning that values the next state by what the exploring policy would really do there.
A whole episode, with its updates, is one call of one native function.

    python examples/custom_algorithm.py
"""

import mindspore as ms
from mindspore import Tensor, nn, ops

from msrl import COLLECT, EVAL, MSRL, Trainer, jit
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.commander import Commander, Schedule
from msrl.blocks.distributions import best, pick
from msrl.blocks.envs.make import make_envs
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.optimizers import Adam, Target
from msrl.blocks.random import RandomStream
from msrl.callbacks import EvaluateCallback, LossCallback

EPISODES = 250
WARM_UP_STEPS = 500


class EpsilonGreedy(nn.Cell):
    """The actor: called with a phase, observations [n, size] and epsilon, it gives int32 actions [n]."""

    def __init__(self, q_net: nn.Cell, seed: int) -> None:
        super().__init__()
        self.q_net = q_net
        self.random = RandomStream(seed, "explore")

    def construct(self, phase: int, obs: Tensor, epsilon: Tensor | None = None) -> Tensor:
        q = self.q_net(obs)
        if phase == EVAL:
            return best(q)
        at_random = self.random.uniform(q.shape[:1]) < epsilon
        return ops.select(at_random, self.random.integers(q.shape[:1], q.shape[1]), best(q))


class ExpectedSarsa(nn.Cell):
    """The learner: one update on a batch. Returns the loss."""

    def __init__(self, q_net: nn.Cell) -> None:
        super().__init__()
        self.q_net = q_net
        self.target = Target(q_net, tau=0.02)
        self.optimizer = Adam(q_net.trainable_params(), max_grad_norm=10.0)
        self.loss_and_gradients = ms.value_and_grad(self.loss, None, self.optimizer.weights)

    def loss(self, obs: Tensor, action: Tensor, targets: Tensor) -> Tensor:
        return squared_error(pick(self.q_net(obs), action), targets).mean()

    def construct(self, batch: dict[str, Tensor], now: dict[str, Tensor]) -> Tensor:
        next_q = self.target.net(batch["next_obs"])
        next_value = (1.0 - now["epsilon"]) * ops.amax(next_q, 1) + now["epsilon"] * next_q.mean(1)
        targets = td_target(batch["reward"], batch["discount"], next_value)
        loss, gradients = self.loss_and_gradients(batch["obs"], batch["action"], targets)
        self.optimizer(gradients, now["learning_rate"])
        self.target.follow()
        return loss


class SarsaTrainer(Trainer):
    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl)
        self.commander = Commander(
            epsilon=Schedule(1.0, 0.02, duration=5000), learning_rate=Schedule(1e-3, 0.0, duration=40_000)
        )
        self.zero = Tensor(0.0, ms.float32)

    @jit
    def train_one_episode(self) -> tuple[Tensor, Tensor, Tensor]:
        total, losses, steps = self.zero, self.zero, self.zero
        while ops.logical_or(steps == 0, ops.logical_not(self.msrl.env.first[0])):
            now = self.commander()
            transition = self.msrl.env.step(self.msrl.agent_act(COLLECT, self.msrl.env.obs, now["epsilon"]))
            self.msrl.replay_buffer_insert(transition)
            self.commander.count_steps(1)
            if self.commander.steps > WARM_UP_STEPS:
                losses += self.msrl.agent_learn(self.msrl.replay_buffer_sample(), now)
            reward = transition["reward"].sum()
            total += reward
            steps += 1
        return losses / ops.maximum(steps, 1.0), total, steps

    @jit
    def evaluate(self) -> Tensor:
        """The mean return of the first episode of each evaluation environment."""
        env = self.msrl.eval_env
        env.restart()
        total, playing = self.zero, ops.ones(env.n_envs)
        while playing.sum() > 0:
            transition = env.step(self.msrl.agent_act(EVAL, env.obs))
            total += (playing * transition["reward"]).mean()
            playing = playing * (1.0 - env.first.astype(ms.float32))
        return total

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"q_net": self.msrl.actor.q_net}

    def networks_loaded(self) -> None:
        self.msrl.learner.target.match()


def make_trainer(env_id: str = "CartPole-v1", seed: int = 0) -> SarsaTrainer:
    env, eval_env = make_envs(env_id, 1, seed), make_envs(env_id, 10, seed, "eval")
    (inputs,), (actions,) = env.observation_spec.shape, env.action_spec.choices
    ms.set_seed(seed)
    q_net = nn.SequentialCell(
        nn.Dense(inputs, 64), nn.ReLU(), nn.Dense(64, 64), nn.ReLU(), nn.Dense(64, actions)
    )
    buffer = ReplayBuffer(env, 100_000, 64, RandomStream(seed, "replay"), gamma=0.99, n_step=5)
    actor, learner = EpsilonGreedy(q_net, seed), ExpectedSarsa(q_net)
    return SarsaTrainer(MSRL(env=env, eval_env=eval_env, actor=actor, learner=learner, buffer=buffer))


if __name__ == "__main__":
    make_trainer().train(EPISODES, [LossCallback(print_rate=50), EvaluateCallback(eval_rate=50)])
