"""Filming episodes. Frames stream to the encoder, so a long episode takes no more memory."""

import contextlib
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from msrl.agent.acting.episodes import Episode, score, seeded_globals
from msrl.agent.acting.predictor import Predictor
from msrl.blocks import extras
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.protocol import name_of
from msrl.blocks.storage.disk import partial_path, writing
from msrl.errors import UsageError

_FRAMES_A_SECOND = 30  # for an environment that states none


class _Camera(gymnasium.Wrapper):
    """Films what happens until `cut`, into `file`."""

    def __init__(self, env: gymnasium.Env, file: Path) -> None:
        super().__init__(env)
        self.file = file
        self._encoder: Generator[None, Any, None] | None = None
        self._shape: tuple[int, ...] = ()

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        self._shoot()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._shoot()
        return result

    def cut(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _render(self) -> np.ndarray:
        try:
            frame = self.env.render()
        except NotImplementedError:
            frame = None
        except gymnasium.error.DependencyNotInstalled as error:
            raise extras.missing("video", f"Drawing {name_of(self)}") from error
        if frame is None:
            raise UsageError(
                f"{name_of(self)} cannot be filmed. Its render() must return an image for "
                'render_mode="rgb_array": uint8 [height, width, 3].'
            )
        frame = np.asarray(frame)
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or self._shape not in ((), frame.shape):
            raise EnvError(
                f"{name_of(self)}.render() must return uint8 [height, width, 3] of one size, but gave "
                f"{frame.dtype} {frame.shape}."
            )
        return frame

    def _shoot(self) -> None:
        frame = self._render()
        height, width = frame.shape[:2]
        with writing(self.file):
            if self._encoder is None:
                self._shape, self._encoder = frame.shape, self._start(width + width % 2, height + height % 2)
            # H.264 needs even sides, and one more row blurs less than scaling does.
            self._encoder.send(np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))

    def _start(self, width: int, height: int) -> Generator[None, Any, None]:
        import imageio_ffmpeg

        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.touch()  # the encoder's own failure to write would name no cause
        rate = self.metadata.get("render_fps") or _FRAMES_A_SECOND
        encoder = imageio_ffmpeg.write_frames(
            os.fspath(self.file), (width, height), fps=rate, macro_block_size=2, ffmpeg_log_level="error"
        )
        encoder.send(None)
        return encoder


def film(
    predictor: Predictor, seeds: Sequence[int], folder: Path, deterministic: bool = True
) -> tuple[list[Episode], list[Path]]:
    """An episode and an MP4 file for each seed. A file's name holds the policy's steps and the seed."""
    extras.require("imageio_ffmpeg", "video", "A video")
    # Frames need no screen or speaker, and SDL complains on a server that has none.
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    ending = ".mp4" if deterministic else "-sampled.mp4"
    episodes: list[Episode] = []
    files = [folder.absolute() / f"step{predictor.steps}-seed{seed}{ending}" for seed in seeds]
    with seeded_globals(seeds[0]), predictor._policy_envs.for_scoring("rgb_array") as env:
        for seed, file in zip(seeds, files, strict=True):
            camera = _Camera(env, partial_path(file))
            try:
                try:
                    episodes += score(
                        predictor, [camera], [seed], deterministic=deterministic, first=len(episodes)
                    )
                finally:
                    camera.cut()
                with writing(file):
                    camera.file.replace(file)
            finally:
                with contextlib.suppress(OSError):
                    camera.file.unlink()
    return episodes, files
