"""JaxMARL's compiled spread task.

Its package has the environments alone, and its algorithms are scripts to copy. So this is MAPPO in their
manner: Flax and Optax, with a whole rollout and its updates as scans in one compiled call. It takes the end
of an episode for a termination, which saves it the final values that msrl computes.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxmarl
import optax

from benchmarks.speed.protocol import Job, serve


class Network(nn.Module):
    widths: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for width in self.widths:
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


class Learner:
    def __init__(self, job: Job) -> None:
        self.s, self.unit, self.env = job.settings, job.unit, jaxmarl.make("MPE_simple_spread_v3")
        self.actor, self.critic = (Network(tuple(self.s["net_arch"]), outputs) for outputs in (5, 1))
        clipping = optax.clip_by_global_norm(self.s["max_grad_norm"])
        self.optimizer = optax.chain(clipping, optax.adam(self.s["learning_rate"], eps=1e-5))
        self.state = jax.jit(self.start)(jax.random.PRNGKey(job.seed))
        self.train = jax.jit(self.rollout_and_updates).lower(self.state).compile()

    def inputs(self, obs: Any) -> tuple[Any, Any]:
        """From [n, agents, width]: the actor's with the agent's id, and the critic's with the state too."""
        rows, agents, _ = obs.shape
        own = jnp.concatenate([obs, jnp.broadcast_to(jnp.eye(agents), (rows, agents, agents))], -1)
        return own, jnp.concatenate([own, jnp.repeat(obs.reshape(rows, 1, -1), agents, 1)], -1)

    def by_agent(self, values: dict[str, Any]) -> Any:
        return jnp.stack([values[name] for name in self.env.agents], 1)

    def outputs(self, weights: Any, obs: Any) -> tuple[Any, Any]:
        own, central = self.inputs(obs)
        return nn.log_softmax(self.actor.apply(weights[0], own)), self.critic.apply(weights[1], central)[
            ..., 0
        ]

    def start(self, key: Any) -> Any:
        obs, envs = jax.vmap(self.env.reset)(jax.random.split(key, self.s["n_envs"]))
        own, central = self.inputs(self.by_agent(obs))
        weights = self.actor.init(key, own), self.critic.init(key, central)
        return weights, self.optimizer.init(weights), envs, self.by_agent(obs), key

    def loss(self, weights: Any, batch: Any) -> Any:
        obs, action, old_log_prob, advantage, target = batch
        log_probs, value = self.outputs(weights, obs)
        ratio = jnp.exp(jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0] - old_log_prob)
        advantage, limit = (advantage - advantage.mean()) / (advantage.std() + 1e-8), self.s["clip_range"]
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - limit, 1 + limit) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (self.s["vf_coef"] * (value - target) ** 2 - gain - self.s["ent_coef"] * entropy).mean()

    def rollout_and_updates(self, state: Any) -> Any:
        weights, moments, envs, obs, key = state
        s, (key, for_steps, for_epochs) = self.s, jax.random.split(key, 3)

        def step(carried: Any, key: Any) -> Any:
            (envs, obs), (for_actions, for_envs) = carried, jax.random.split(key)
            log_probs, value = self.outputs(weights, obs)
            action = jax.random.categorical(for_actions, log_probs)
            actions, keys = (
                dict(zip(self.env.agents, action.T, strict=True)),
                jax.random.split(for_envs, len(obs)),
            )
            following, envs, reward, done, _ = jax.vmap(self.env.step)(keys, envs, actions)
            log_prob = jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]
            stored = obs, action, log_prob, value, self.by_agent(reward), self.by_agent(done)
            return (envs, self.by_agent(following)), stored

        def estimate(carried: Any, row: Any) -> Any:
            (later, next_value), (value, reward, done) = carried, row
            advantage = reward + s["gamma"] * (1 - done) * (next_value + s["gae_lambda"] * later) - value
            return (advantage, value), advantage

        def update(carried: Any, batch: Any) -> Any:
            changes, moments = self.optimizer.update(jax.grad(self.loss)(carried[0], batch), carried[1])
            return (optax.apply_updates(carried[0], changes), moments), None

        def epoch(carried: Any, key: Any) -> Any:
            order = jax.random.permutation(key, self.unit).reshape(-1, s["batch_size"])
            return jax.lax.scan(update, carried, [x.reshape(self.unit, *x.shape[2:])[order] for x in rollout])

        (envs, obs), steps = jax.lax.scan(step, (envs, obs), jax.random.split(for_steps, s["n_steps"]))
        last_value = self.outputs(weights, obs)[1]
        advantage = jax.lax.scan(estimate, (0 * last_value, last_value), steps[3:], reverse=True)[1]
        rollout = *steps[:3], advantage, advantage + steps[3]
        learnt = jax.lax.scan(epoch, (weights, moments), jax.random.split(for_epochs, s["n_epochs"]))[0]
        return *learnt, envs, obs, key

    def run(self, steps: int) -> None:
        for _ in range(steps // self.unit):
            self.state = self.train(self.state)
        jax.block_until_ready(self.state)


if __name__ == "__main__":
    serve(Learner)
