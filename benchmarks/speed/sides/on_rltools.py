"""RLtools, with its own C++ Pendulum. It has no DQN, and its PPO takes continuous actions only.

Its SAC works out the targets once for each critic, where the others share them. No setting changes that.
"""

import os
from pathlib import Path

from benchmarks.speed.protocol import Job, serve

PENDULUM = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
template <typename T, typename TI>
using ENVIRONMENT_FACTORY =
    rl_tools::rl::environments::Pendulum<rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""


def offer_openblas(folder: Path) -> None:
    """RLtools links a system's -lblas. Offer it the OpenBLAS wheel, whose symbols have a prefix."""
    import scipy_openblas32

    libraries = scipy_openblas32.get_lib_dir()
    (folder / "libblas.so").symlink_to(Path(libraries, "libscipy_openblas.so"))
    os.environ.update(
        RL_TOOLS_DISABLE_MKL="1",
        RL_TOOLS_COMPILER="g++ -Dcblas_sgemm=scipy_cblas_sgemm -Dcblas_dgemm=scipy_cblas_dgemm",
        LIBRARY_PATH=str(folder),
        LD_RUN_PATH=libraries,
    )


class Learner:
    def __init__(self, job: Job) -> None:
        settings, folder = job.settings, Path(job.folder)
        width, *others = settings["net_arch"]
        if (job.algorithm, job.env) != ("SAC", "Pendulum-v1") or set(others) - {width}:
            raise ValueError("This side runs SAC on Pendulum, with layers of one width.")
        if (settings["train_freq"], settings["gradient_steps"]) != (1, 1):
            raise ValueError("This side makes one update for each step.")
        (folder / "environment.h").write_text(PENDULUM)
        offer_openblas(folder)
        import rltools  # it reads the choice of BLAS as it is imported

        network = {
            "BATCH_SIZE": settings["batch_size"],
            "HIDDEN_DIM": width,
            "NUM_LAYERS": len(settings["net_arch"]) + 1,  # it counts the output layer
            "ACTIVATION_FUNCTION": settings["activation"].upper(),
            "POLYAK": 1 - settings["tau"],
        }
        module = rltools.SAC(
            {"path": job.folder, "observation_dim": 3, "action_dim": 1},
            enable_evaluation=False,
            force_blas=True,
            GAMMA=settings["gamma"],
            OPTIMIZER_ALPHA=settings["learning_rate"],
            N_ENVIRONMENTS=settings["n_envs"],
            N_WARMUP_STEPS=settings["learning_starts"],
            REPLAY_BUFFER_CAP=settings["buffer_size"],
            STEP_LIMIT=10**9,  # past it, a step returns at once
            **{f"{owner}_{name}": value for owner in ("ACTOR", "CRITIC") for name, value in network.items()},
        )
        self.state = module.State(job.seed)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.state.step()


if __name__ == "__main__":
    serve(Learner)
