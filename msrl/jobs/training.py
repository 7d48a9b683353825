"""What one `msrl train` is to do, as data that can go to another process."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msrl.config.names import shell_path
from msrl.errors import UsageError

if TYPE_CHECKING:
    from msrl.agent.agent import Agent, TrainResult


class Plan(NamedTuple):
    steps: int | None
    target_return: float | None
    eval_every: int | None
    save_every: int | None
    patience: int | None = None


@dataclass(frozen=True)
class Job:
    algo: str | None  # None for a fork, like `env`
    env: str | None
    seed: int | None
    out: str | None
    layers: list[Any]
    plan: Plan
    placement: tuple[str | None, str, int | None]  # the engine, the device and the card
    _: KW_ONLY
    recipe: bool
    resume: bool
    overwrite: bool
    save_buffer: bool
    check: bool
    eval_env: str | None
    model: str | None
    source: Path | None
    trust: bool = False

    def begun(self) -> dict[str, Any] | None:
        """The run.json of a run in `out` that has a checkpoint."""
        from msrl.blocks.storage.run_folder import RunFolder

        run = RunFolder(str(self.out))
        return RunFolder.open(run.path).info if run.checkpoints.names() or not run.is_untrained() else None

    def continued(self) -> "Job":
        """A fork that has been made is resumed like any other run."""
        from msrl.agent.runs.stored import find_checkpoint
        from msrl.agent.runs.trust import require_for_run
        from msrl.blocks.storage.run_folder import RunFolder

        if self.source is None or not self.resume or not (begun := self.begun()):
            return self
        run, _ = find_checkpoint(self.source.expanduser().absolute())
        parent = begun["extras"].get("forked_from", {}).get("run")
        if parent is None or Path(parent).resolve() != run.path.resolve():
            raise UsageError(
                f"{self.out} holds {f'a fork of {parent}' if parent else 'a run that is no fork'}, and not "
                f"one of {run.path}. Choose another --out, or go on with it without --from."
            )
        given = {"environment": self.env, "eval_env": self.eval_env, "model": self.model}
        require_for_run(RunFolder.open(str(self.out)), self.trust, **given)
        env, seed = self.env or begun["environment"], begun["seed"] if self.seed is None else self.seed
        return dataclasses.replace(self, algo=begun["algorithm"], env=env, seed=seed, source=None)

    def agent(self) -> "Agent":
        from msrl.agent import catalogue, forking, loading
        from msrl.agent.runs.pacing import check_plan

        check_plan(*self.plan)  # before --overwrite deletes anything
        if self.source is not None:
            changes = forking.Changes(self.layers, self.env, self.eval_env, self.seed, self.model)
            overwrite = self.overwrite or self.resume
            return loading.fork_run(
                self.source, self.out, changes, self.placement, overwrite, self.save_buffer, self.trust
            )
        engine, device, device_id = self.placement
        more = {key: value for key in ("eval_env", "model") if (value := getattr(self, key)) is not None}
        return catalogue.agent_class(str(self.algo))(
            self.env,
            seed=self.seed or 0,
            exp_name=self.out,
            cfg=self.layers,
            engine=engine,
            device=device,
            device_id=device_id,
            resume=self.resume,
            overwrite=self.overwrite,
            save_buffer=self.save_buffer,
            recipe=self.recipe,
            trust=self.trust,
            **more,
        )

    def beginning(self, agent: "Agent") -> str | None:
        """Where a new run's settings come from."""
        from msrl.agent import catalogue
        from msrl.config import zoo

        if self.source is not None:
            return f"Starting from {shell_path(self.source)}, at step {agent.steps:,}."
        if not agent.steps and any(map(zoo.is_zoo, self.layers)):
            return "Starting from the Zoo's settings, with Stable-Baselines3's defaults and no recipe."
        if agent.steps or not self.recipe or self.env is None:
            return None
        algo, env = str(self.algo), str(self.env)
        if catalogue.is_supported(env, algo):
            return f"Starting from {algo}'s recipe for {env}; --no-recipe starts from its default settings."
        return f"{algo} has no recipe for {env}: starting from its default settings."

    def train(self, agent: "Agent", callbacks: Sequence[Any] = (), progress: bool = True) -> "TrainResult":
        from msrl.doctor.first_update import FirstUpdateCheck

        steps, target_return, eval_every, save_every, patience = self.plan
        return agent.train(
            steps,
            [FirstUpdateCheck(agent.trainer), *callbacks] if self.check else callbacks,
            target_return=target_return,
            eval_every=eval_every,
            save_every=save_every,
            patience=patience,
            progress=progress,
        )

    def report(self, agent: "Agent", result: "TrainResult") -> dict[str, Any]:
        names = {"algorithm": self.algo or agent.algorithm, "env": self.env or agent._environment.name}
        return {**names, "seed": agent.seed, **dataclasses.asdict(result)}
