"""Compiling a Machine's program, and checking it against Python. Importing this imports Numba."""

from msrl.blocks.envs.host.translated import trial
from msrl.blocks.envs.host.translated.machine import Machine
from msrl.blocks.envs.translator.machine.build import note_of

_WARM_SECONDS, _COLD_SECONDS, _SECONDS_FOR_A_LINE = 0.3, 2.0, 0.003
_GAIN = 0.9  # the share of a step's time in Python that compiling saves


def seconds_to_compile(machine: Machine) -> float:
    source = machine.program.source
    return (
        _WARM_SECONDS
        if note_of(source).exists()
        else _COLD_SECONDS + _SECONDS_FOR_A_LINE * source.text.count("\n")
    )


def repays(machine: Machine, steps: int) -> bool:
    return steps * _GAIN * trial.Episodes(machine, 200, 0.05).seconds > seconds_to_compile(machine)


def load_checked(machine: Machine) -> None:
    """`machine.load`, after a trial if this program has never had one."""
    machine.read()
    if not machine.is_built and not note_of(machine.program.source).exists():
        trial.compare(machine, trial.Episodes(machine))
        note_of(machine.program.source).touch()
        machine.read()
    machine.load()
