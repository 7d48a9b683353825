"""msrl, through Agent.train with its usual callbacks and logs."""

import time
import timeit
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from mindspore import Parameter, Tensor, nn, ops  # before the clock starts, as every side's framework

import msrl
from benchmarks.speed.protocol import Job, serve
from benchmarks.speed.workloads import RANDOM_STEPS, as_the_peers
from msrl.algorithms import trainer_class

LONGER_THAN_ANY_RUN = 10**8


class Products(nn.Cell):
    COUNT = 40

    def __init__(self) -> None:
        super().__init__()
        self.x, self.weight = (Parameter(np.eye(256, dtype=np.float32), name=name) for name in "xw")

    @msrl.jit
    def run(self) -> Tensor:
        x = self.x
        for _ in range(self.COUNT):
            x = ops.matmul(x, self.weight)
        return ops.assign(self.x, x)


def random_dataset(folder: Path, env_id: str) -> Path:
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    (episodes, length, observation, action), rng = RANDOM_STEPS.values(), np.random.default_rng(0)
    with gymnasium.make(env_id) as env:
        storage = MinariStorage.new(folder, env.observation_space, env.action_space)
    storage.update_episodes(
        EpisodeBuffer(
            observations=rng.uniform(-1, 1, (length + 1, observation)),
            actions=rng.uniform(-1, 1, (length, action)),
            rewards=rng.uniform(-1, 1, length),
            terminations=np.zeros(length, bool),
            truncations=np.arange(length) == length - 1,
        )
        for _ in range(episodes)
    )
    return folder


def vector(job: Job) -> Any:
    return gymnasium.make_vec(job.env, job.settings["n_envs"], vectorization_mode="vector_entry_point")


class Learner:
    def __init__(self, job: Job) -> None:
        if job.options.get("recipe"):
            cfg = {"eval_episodes": job.settings["eval_episodes"]}
        else:
            # Every setting is given, so that the environment's recipe cannot change the work.
            defaults = trainer_class(job.algorithm).Settings().model_dump()
            cfg = {
                **defaults,
                **as_the_peers(job.algorithm),
                "total_steps": LONGER_THAN_ANY_RUN,
                **job.settings,
            }
            cfg["env_workers"] = job.options.get("env_workers", 0)
        if job.algorithm == "IQL":
            cfg["dataset"] = random_dataset(Path(job.folder, "dataset"), job.env)
        self.job, self.steps = job, 0
        self.agent = getattr(msrl, f"{job.algorithm}Agent")(
            **({"env": vector(job)} if job.options.get("vector") else {"env_id": job.env}),
            seed=job.seed,
            exp_name=str(Path(job.folder, "run")),
            cfg=cfg,
            engine=job.options["engine"],
        )

    def run(self, steps: int) -> None:
        self.steps += steps
        self.agent.train(step=self.steps)

    def begin(self, steps: int) -> None:
        """Up to the first updates, and an evaluation."""
        self.agent.train(step=steps, eval_every=steps)

    def product_limit(self) -> float:
        """GFLOP/s of 256x256x256 products that stay in cache, on all the threads of a program."""
        products, seconds = Products(), []
        for _ in range(30):
            start = time.perf_counter()
            products.run()
            seconds.append(time.perf_counter() - start)
        return 2e-9 * 256**3 * Products.COUNT / min(seconds)

    def step_environments(self, steps: int) -> None:
        """The job's environments in Python, with no learner."""
        rng, n_envs = np.random.default_rng(0), self.job.settings["n_envs"]
        if self.job.options.get("vector"):
            env = vector(self.job)
            env.reset(seed=0)
            for actions in rng.integers(2, size=(steps // n_envs, n_envs)):
                env.step(actions)
            return
        env = gymnasium.make(self.job.env)
        env.reset(seed=0)
        for action in rng.integers(2, size=steps).tolist():
            if any(env.step(action)[2:4]):
                env.reset()

    def time_predictions(self, turns: int) -> list[list[float]]:
        """Pairs of microseconds: for `predict`, and for the exported policy in ONNX Runtime on one thread."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.agent.export(), options)
        (name,), observation = (x.name for x in session.get_inputs()), self.agent.make_env().reset(seed=0)[0]
        sides = (
            lambda: self.agent.predict(observation),
            lambda: session.run(["action"], {name: observation[None]})[0][0],
        )
        np.testing.assert_allclose(sides[0](), sides[1](), atol=1e-4)
        return [[timeit.timeit(side, number=100) * 1e4 for side in sides] for _ in range(turns)]

    def solve(self, target: float, every: int, limit: int) -> dict[str, Any]:
        self.agent.train(step=limit, target_return=target, eval_every=every)
        return {"solved": self.agent.steps < limit, "steps": self.agent.steps}


if __name__ == "__main__":
    serve(Learner)
