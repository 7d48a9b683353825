"""The base class of every algorithm: the loop over episodes, and loading checkpoints."""

import os
import re
import signal
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Parameter, nn

from msrl.blocks import cluster
from msrl.blocks.schema import explain_missing_field
from msrl.blocks.state import CheckpointKeys, named_state
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.network_folder import Loaded, NetworkFolder, NothingSavedError
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.interrupts import Interrupts
from msrl.callbacks.manager import CallbackManager
from msrl.engine.choice import resolve_engine
from msrl.engine.private import with_plain_sums
from msrl.errors import MsrlError, UsageError, whole_number
from msrl.trainer import results

_RETURNS = {
    "train_one_episode": results.EXPECTED,
    "evaluate": "the mean return",
    "trainable_variables": 'the networks by name, such as {"policy_net": cell}',
}


class MissingMethodError(MsrlError, NotImplementedError):
    """A Trainer lacks a method that subclasses must give."""


class Trainer(nn.Cell):
    """Subclasses give `train_one_episode`, `evaluate` and `trainable_variables`.

    `msrl` is the MSRL handler, or None for a trainer that needs none. `engine` is auto, native, graph, eager,
    or cuda for the native engine on an NVIDIA card.
    `episodes_done` counts over all calls of `train`, and goes on from a restored checkpoint's number.
    """

    def __init__(self, msrl: Any = None, engine: str | None = None) -> None:
        super().__init__()
        self.msrl = msrl
        self.engine = resolve_engine(engine)
        self.episodes_done = 0
        self._own_folders: set[Path] = set()

    def checkpoint_keys(self) -> CheckpointKeys:
        """For members that checkpoints know by another name than their attribute's. See `named_state`."""
        return {}

    def train_one_episode(self) -> tuple[Any, ...]:
        """Collect and learn once. Returns (loss, rewards, steps) or (loss, rewards, steps, others)."""
        raise self.__missing("train_one_episode")

    def evaluate(self) -> Any:
        """Returns the policy's mean return."""
        raise self.__missing("evaluate")

    def trainable_variables(self) -> dict[str, Any]:
        """Returns the networks that checkpoints hold, by name, with the policy first."""
        raise self.__missing("trainable_variables")

    def logged_values(self) -> dict[str, float | None]:
        """More numbers about the last episode, by name, for callbacks and the metrics. None is no value."""
        return {}

    def evaluation_values(self) -> dict[str, float | None]:
        """Likewise about the last evaluation. `logged_values` must name them too, with None."""
        return {}

    def _first_non_finite(self) -> str:
        """A sentence on where a NaN began, if that is known."""
        return ""

    def ready_to_evaluate(self) -> bool:
        """False asks a callback that wants to evaluate to try again after the next episode."""
        return True

    def networks_loaded(self) -> None:
        """Called after networks were loaded from `.ckpt` files: the place to copy them to their targets."""

    def align_workers(self) -> None:
        """Called on each of several workers before they train. Gives them worker 0's networks."""
        for network in self.__networks().values():
            is_cell = isinstance(network, nn.Cell)
            cluster.copy_from_first(named_state(network).values() if is_cell else [network])
        self.networks_loaded()

    def train(
        self,
        episodes: int,
        callbacks: Callback | Iterable[Callback] | None = None,
        ckpt_path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Restore the newest checkpoint in `ckpt_path`, if there is one, and run `episodes` more episodes."""
        episodes = whole_number("episodes", episodes)
        manager = CallbackManager(callbacks)
        if cluster.rank():
            manager = CallbackManager([each for each in manager.callbacks if not each.first_worker_only])
        params = CallbackParam(_own_folders=self._own_folders, _cause=self._first_non_finite)
        defers = manager.defers_interrupts or cluster.size() > 1  # workers stop together
        with (
            Interrupts(partial(_interrupt, params) if defers else None) as interrupts,
            cluster.failing_together(BaseException),
            with_plain_sums(),
        ):
            if ckpt_path is not None and cluster.rank() == 0:
                self.__restore(ckpt_path)
            if cluster.size() > 1:
                self.episodes_done, episodes = cluster.share([self.episodes_done, episodes])
                self.align_workers()
            params.cur_episode = self.episodes_done
            params.episodes_num = self.episodes_done + episodes
            params.evaluate = partial(self.__score_for, params, interrupts)
            params.ready_to_evaluate = self.ready_to_evaluate
            try:
                params.vars = self.__networks()
            except MissingMethodError:
                params.vars = {}  # only checkpoints need them, and CheckpointCallback says so
            with manager:
                manager.begin(params)
                self.__run_episodes(manager, params, interrupts)
                manager.end(params)

    def load_and_eval(self, ckpt_path: str | os.PathLike[str] | None = None) -> float:
        """Load every network from `ckpt_path`, evaluate, and print and return the result."""
        if ckpt_path is None:
            raise CheckpointError("load_and_eval needs ckpt_path: a folder of checkpoints, or a .ckpt file.")
        with Interrupts() as interrupts, with_plain_sums():
            loaded = self.__load(ckpt_path, scoring=True)
            result = float(self.__score(interrupts))
        files = ", ".join(map(str, loaded.files.values()))
        print(f"Evaluate result is {result:.3f}, checkpoint file in {files}", flush=True)
        return result

    # Two underscores, so that no method of a subclass replaces one of these by chance.

    def __run_episodes(self, manager: CallbackManager, params: CallbackParam, interrupts: Interrupts) -> None:
        done, run_episode, logged_values = self.episodes_done, self.train_one_episode, self.logged_values
        alone = cluster.size() == 1
        try:
            while done < params.episodes_num and not (params.stop_requested if alone else _any_stop(params)):
                params.cur_episode, params.eval_result = done, None
                manager.episode_begin(params)
                results.record(run_episode(), params)
                params.metrics = logged_values()
                interrupts.reclaim()
                done += 1
                manager.episode_end(params)
        except KeyError as error:
            explain_missing_field(error)
            raise
        finally:
            self.episodes_done = done  # only now: setting a Cell's attribute is slow

    def __score(self, interrupts: Interrupts) -> float:
        result = results.mean(self.evaluate(), "evaluate", "its result")
        interrupts.reclaim()
        return result

    def __score_for(self, params: CallbackParam, interrupts: Interrupts) -> float:
        result = self.__score(interrupts)
        params.metrics = {**params.metrics, **self.evaluation_values()}
        return result

    def __restore(self, ckpt_path: str | os.PathLike[str]) -> None:
        try:
            loaded = self.__load(ckpt_path)
        except NothingSavedError:
            start = "going on with the present weights" if self.episodes_done else "starting fresh"
            print(f"No checkpoint in {ckpt_path} yet: {start}.", flush=True)
            return
        files = ", ".join(map(str, loaded.files.values()))
        print(f"Restored {files}: going on after episode {loaded.episode}.", flush=True)

    def __load(self, ckpt_path: str | os.PathLike[str], scoring: bool = False) -> Loaded:
        if not isinstance(ckpt_path, (str, os.PathLike)) or ckpt_path == "":
            raise CheckpointError(
                f"ckpt_path must be the path of a folder or a .ckpt file, not {ckpt_path!r}."
            )
        networks = self.__networks()
        if not networks:
            raise CheckpointError(f"trainable_variables() names no network to load from {ckpt_path}.")
        loaded = NetworkFolder(Path(ckpt_path).expanduser(), networks).load(needs_first=scoring)
        self.episodes_done = loaded.episode
        self._own_folders.clear()
        self._own_folders.update(file.absolute().parent.parent.resolve() for file in loaded.files.values())
        self.networks_loaded()
        return loaded

    def __networks(self) -> dict[str, Any]:
        networks = self.trainable_variables()
        if not isinstance(networks, Mapping) or not all(
            isinstance(network, (nn.Cell, Parameter)) for network in networks.values()
        ):
            raise UsageError(f"trainable_variables must return {_RETURNS['trainable_variables']}.")
        for name in networks:
            if not isinstance(name, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", name):
                raise UsageError(f"trainable_variables: {name!r} cannot name a network's folder.")
        return dict(networks)

    def __missing(self, method: str) -> MissingMethodError:
        return MissingMethodError(
            f"{type(self).__name__} must define {method}(), returning {_RETURNS[method]}."
        )


def _interrupt(params: CallbackParam, signal_name: str) -> None:
    params.interrupted = True
    params.request_stop(signal_name)


def _any_stop(params: CallbackParam) -> bool:
    """Whether any worker wants to stop. A signal that came to one of them goes to all."""
    number = (signal.SIGINT if params.stop_reason == "SIGINT" else signal.SIGTERM) * params.interrupted
    stop, number = cluster.gather([params.stop_requested, number], np.int32).max(0)
    if number and not params.interrupted and threading.current_thread() is threading.main_thread():
        signal.raise_signal(number)
    if stop:
        params.request_stop()
    return bool(stop)
