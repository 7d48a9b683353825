"""Score a run's newest network files with `Trainer.load_and_eval`."""

import argparse
import sys
from pathlib import Path

from msrl import MsrlError, load
from msrl.agent.runs.stored import find_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--device-id", type=int)
    parser.add_argument("--engine")
    parser.add_argument("--trust", action="store_true", help="import the code that the run names")
    arguments = parser.parse_args()

    run, checkpoint = find_checkpoint(arguments.run.expanduser())
    place = {key: getattr(arguments, key) for key in ("engine", "device", "device_id")}
    with load(run.path, trust=arguments.trust, **place) as agent:
        agent.eval_envs.require()
        agent.trainer.load_and_eval(checkpoint.path)


if __name__ == "__main__":
    try:
        main()
    except MsrlError as error:
        sys.exit(f"error: {error}")
