"""What a bundle checks and times."""

import time

from benchmarks.speed.workloads import PPO, WORKLOADS
from msrl import algorithms
from msrl.engine.threads import thread_count
from tests.bundle.kernels import KERNELS
from tests.bundle.record import recording
from tests.devices.cases import CASES, settings_of
from tests.fuzz.generate import generate
from tests.fuzz.program import load

_SMALL = {"net_arch": [16], "eval_episodes": 2, "learning_starts": 4, "buffer_size": 64, "n_steps": 8}
_SMALL |= {"batch_size": 8, "n_epochs": 2}
_C = WORKLOADS["C"].settings
_MANY = PPO | {"n_envs": 4096, "n_steps": 32, "batch_size": 16384, "learning_rate": 3e-3, "ent_coef": 0.0}
_MANY |= {"gamma": 0.98}  # at 0.99, forty rollouts are too few on most seeds

# Large enough to need many blocks, large tiles, sums in pieces and a long sort.
WIDE = {
    "PPO on 1024 environments": (
        "CartPole-v1",
        PPO | {"n_envs": 1024, "n_steps": 8, "batch_size": 8192, "n_epochs": 1},
    ),
    "SAC at 256x256": ("Pendulum-v1", _C | {"learning_starts": 14, "buffer_size": 64}),
}
ALGORITHMS = [*CASES, *WIDE]
# The algorithm, its task, its settings, the calls that are timed, and the target on an H100.
TIMED = {
    "PPO": ("PPO", "CartPole-v1", _MANY, 40, "20 million steps a second, and a return of 475"),
    "C": ("SAC", "Pendulum-v1", _C, 10, "20 times two cores"),
}


def trainer_of(case, scratch, **more):
    kind = algorithms.trainer_class(case.split()[0])
    env, settings = WIDE[case] if case in WIDE else (CASES[case][0], settings_of(case, scratch / case))
    small = {key: value for key, value in _SMALL.items() if key in kind.Settings.model_fields}
    return kind.build(env, small | settings, **more)


def training_call(case, scratch):
    """Of a few steps and updates. Where Python drives the loop, it is the last call that changes most."""
    with recording() as calls:
        trainer = trainer_of(case, scratch)
        trainer.stop_at(16)
        while not int(trainer.msrl.actor.commander.updates.asnumpy()):
            trainer.train_one_episode()
        trainer.close()

    def changes(call):
        return sum(call.after[buffer].tobytes() != value.tobytes() for buffer, value in call.before.items())

    return max(reversed(calls), key=changes)


def kernel_call(name, bfloat16=False):
    with recording(bfloat16) as calls:
        KERNELS[name]().run(*KERNELS[name].ARGUMENTS)
    return calls[0]


def generated_call(seed, scratch):
    module = load(generate(seed).source(), scratch)
    with recording() as calls:
        module.Case().run(*module.ARGUMENTS)
    return calls[0]


def workload(algorithm, env, settings, calls, target):
    """A training call, an evaluation, and what run.py says of them. The CPU is timed here."""
    kind = algorithms.trainer_class(algorithm)
    with recording() as recorded:
        trainer = kind.build(env, settings)
        trainer.train_one_episode()
        while trainer.steps <= settings.get("learning_starts", 0):
            trainer.train_one_episode()
        training = recorded[-1 if "learning_starts" in settings else 0]
        if "learning_starts" in settings:  # all steps that are timed have their updates
            training.before = training.after
        trainer.evaluate()
    rates = []
    for _ in range(3):
        steps, started = trainer.steps, time.perf_counter()
        trainer.train_one_episode()
        rates.append((trainer.steps - steps) / (time.perf_counter() - started))
    about = {"calls": calls, "cpu_rate": max(rates), "cpu_cores": thread_count(), "target": target}
    return training, recorded[-1], about
