"""Settings in the format of RL Baselines3 Zoo: a section for each environment, in Stable-Baselines3's terms.

A key means here what it means there, or is refused. What a section leaves out gets the default from there.
"""

from msrl.config.zoo.files import is_zoo, read_layers, section_in
from msrl.config.zoo.section import Section

__all__ = ["Section", "is_zoo", "read_layers", "section_in"]
