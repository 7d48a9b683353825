"""Settings that are valid, and yet unlikely to do what the user meant. Most come from changing a recipe."""

from typing import Any

_SPENT = 0.05  # a learning rate that ends below this share of its start has next to stopped
_SCHEDULED = ("learning_rate", "clip_range", "action_noise")
_SWITCHES = {
    "lstm_hidden_size": "recurrent",
    "sde_sample_freq": "use_sde",
    "use_sde_at_warmup": "use_sde",
    "use_expln": "use_sde",
    "n_sampled_goal": "her",
    **dict.fromkeys(("munchausen_alpha", "munchausen_temperature", "munchausen_clip"), "munchausen"),
    **dict.fromkeys(("bonus_coef", "bonus_gamma"), "exploration_bonus"),
    **dict.fromkeys(("checkpoint_episodes", "checkpoint_episodes_from"), "policy_checkpoints"),
}


def settings_warnings(settings: Any, step: int) -> dict[str, str]:
    """Warnings about training to `step`, by the setting that each is about."""
    values, total, found = dict(settings), settings.total_steps, {}
    for name in _SCHEDULED:
        start, end = values.get(name), values.get(f"{name}_final")
        if start is not None and end is not None and end > start:
            found[name] = (
                f"{name} rises from {start:g} to {name}_final={end:g}. "
                f"Set both, or {name}_final=null to keep it constant."
            )
    if values.get("learning_starts", 0) >= max(total, step):
        found["learning_starts"] = (
            f"Nothing is learnt before learning_starts={settings.learning_starts:,}, "
            f"and the run ends at step {max(total, step):,}. Lower learning_starts."
        )
    for name, switch in _SWITCHES.items():
        if (
            name in values
            and not values.get(switch, True)
            and values[name] != type(settings).model_fields[name].default
        ):
            found[name] = f"{name} does nothing without {switch}."
    if values.get("target_dropout") and not (settings.dropout_rate or settings.critic_dropout_rate):
        found["target_dropout"] = "target_dropout does nothing without critic_dropout_rate."
    end = settings.learning_rate_final
    if step > total and end is not None and end < _SPENT * settings.learning_rate:
        found["total_steps"] = (
            f"The learning rate falls to {end:g} at total_steps={total:,}, so little is learnt from there to "
            f"step {step:,}. To learn for longer, fork it with a larger total_steps (--from, agent.fork)."
        )
    return found


def schedules_under_way(before: dict[str, Any], now: dict[str, Any], steps: int) -> list[str]:
    """For a fork at `steps` that changes where a schedule starts, and not where it ends."""
    texts = []
    for name in _SCHEDULED:
        start, end = now.get(name), now.get(f"{name}_final")
        if steps and end is not None and start != before[name] and end == before[f"{name}_final"]:
            value = end + (start - end) * max(1 - steps / now["total_steps"], 0)
            texts.append(
                f"{name}={start:g} is the value at step 0 of a schedule, which is at {value:.3g} by this "
                f"fork's step {steps:,}. Set {name}_final=null to keep it constant."
            )
    return texts
