"""Score a run's newest network files with `Trainer.load_and_eval`, in a trainer that is built afresh."""

import argparse
import sys
from pathlib import Path

from msrl import MsrlError, algorithms
from msrl.agent.device import engine_on
from msrl.agent.runs.stored import find_checkpoint, stored_settings
from msrl.agent.runs.stored_environment import stored_spaces
from msrl.blocks.envs.space_record import building_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a built-in algorithm's run")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--device-id", type=int)
    parser.add_argument("--engine")
    arguments = parser.parse_args()

    run, checkpoint = find_checkpoint(arguments.run.expanduser())
    engine = engine_on(arguments.device, arguments.device_id, arguments.engine)
    kind = algorithms.trainer_class(run.info["algorithm"])
    with building_for(stored_spaces(run)):
        trainer = kind.build(
            run.info["environment"],
            stored_settings(run, kind),
            seed=run.info["seed"],
            engine=engine,
            eval_env=run.info["extras"].get("eval_env"),
        )
    trainer.load_and_eval(checkpoint.path)
    trainer.close()


if __name__ == "__main__":
    try:
        main()
    except MsrlError as error:
        sys.exit(f"error: {error}")
