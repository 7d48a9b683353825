"""MAPPO (Yu et al., 2022): IPPO whose critics see the whole state. An actor sees only its own part."""

from pydantic import Field

from msrl.algorithms.ippo import IPPOSettings, IPPOTrainer, TeamReward
from msrl.algorithms.joint_policy import JointActorCritic
from msrl.algorithms.parts import Setup
from msrl.blocks.policy import Policy


class MAPPOSettings(IPPOSettings):
    global_state: bool = Field(True, description="false: the critics see all observations, and not state()")
    team_reward: TeamReward = Field("auto", description=IPPOSettings.model_fields["team_reward"].description)


class MAPPOTrainer(IPPOTrainer):
    Settings = MAPPOSettings

    @classmethod
    def make_policy(cls, setup: Setup) -> Policy:
        return JointActorCritic(setup, cls.policy_for(setup.settings), central=True)
