"""Writes docs/reference/commands.md and settings.md from the code. `make reference` runs this."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from parl_agents.cli.parser import build_parser
from parl_agents.config import recipes
from parl_agents.settings import OfflineSettings, OffPolicySettings, OnPolicySettings

COMMANDS = """# Commands

This page lists every command with its arguments, as `parl-agents COMMAND --help` does.
`python -m parl_agents` is the same program as `parl-agents`.
[The training guide](../guides/training.md) shows how the commands work together.
"""

SETTINGS = """# Settings

This page lists every setting, by topic. You can give a setting in three ways:

- on the command line, as `--set gamma=0.98`;
- in Python, as `pa.train("ppo", "Hopper-v5", gamma=0.98)`;
- in a YAML file for `--config`, as the line `gamma: 0.98`.

The tables show base defaults. Each algorithm's [recipe](../guides/training.md) overrides many of them,
depending on the environment. To see the values that a run would use, run `parl-agents recipes ppo Hopper-v5`
with your algorithm and environment. If only some algorithms have a setting, its row names them in italics.
"""

TOPICS = {
    "Length and seed of a run": "steps minutes until_return seed preset init_from",
    "Logging and checkpoints": "log_seconds log_info track checkpoint_seconds keep_checkpoints best_by",
    "Evaluation": "eval_every eval_episodes eval_env_kwargs",
    "Parallel environments and actors": """num_envs rollout_steps actors overlap data_parallel max_lag
        actor_timeout max_restarts""",
    "Clusters": "cluster cluster_key cluster_files cluster_timeout",
    "Device and speed": "device compile precision",
    "The environment": "env_kwargs wrappers observation_keys vectorize autoreset_mode stagger_episodes",
    "Images and Atari": """frame_size frame_stack frame_skip grayscale frame_normalization noop_max
        fire_on_reset terminal_on_life_loss sticky_actions""",
    "Observations, rewards and costs": """normalize_observations observation_scale gamma final_gamma
        clip_rewards scale_rewards popart cost_limits""",
    "Networks": """hidden_sizes activation encoder shared_encoder critic_only critics critic_hidden_sizes
        layer_norm dueling quantiles cloned_actor""",
    "Action distributions": "distribution state_dependent_scale initial_log_scale min_log_scale pointer",
    "Recurrent policies": """memory memory_for memory_size memory_window latent_size latent_loss_coeff
        latent_kl_coeff sequence_length burn_in""",
    "Optimisation": """learning_rate critic_learning_rate learning_rate_schedule learning_rate_warmup
        optimizer optimizer_epsilon weight_decay max_grad_norm epochs minibatch_size""",
    "Exploration": """entropy_coeff entropy_schedule learn_temperature target_entropy exploration_steps
        final_epsilon exploration_noise correlated_noise noise_steps intrinsic_reward intrinsic_coeff""",
    "On-policy losses": """gae_lambda normalize_advantages vf_loss_coeff clip_range clip_schedule
        value_clip_range target_kl recompute_advantages vtrace_lambda clip_rho_threshold
        clip_pg_rho_threshold sum_loss baseline""",
    "The replay buffer": """buffer_size learning_starts updates_per_step n_step cut_returns save_buffer
        prioritized priority_exponent importance_exponent hindsight hindsight_fraction""",
    "Off-policy losses": """tau target_update_every double huber_loss policy_delay target_noise
        target_noise_clip critic_warmup anchor_coeff beta delta""",
    "Multi-agent learning": """policies fixed_agents central_critic observe_others opponent_pool pool_share
        eval_opponent mixer mixer_size output_penalty""",
    "Offline learning": """dataset columns observation_space action_space held_out estimate_every expectile
        max_weight conservative_coeff action_samples""",
    "Evolution strategies": "population noise_scale",
}
"""Every setting must stand under one topic."""

FAMILIES = {"on-policy": OnPolicySettings, "off-policy": OffPolicySettings, "offline": OfflineSettings}


def cell(text: str) -> str:
    """Return `text` as one cell of a Markdown table."""
    return " ".join(text.split()).replace("|", r"\|")


def anchor(heading: str) -> str:
    return "#" + heading.lower().replace(",", "").replace(" ", "-")


def subcommands(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str, argparse.ArgumentParser]]:
    """Yield the name, the summary and the parser of each command, followed by those of its own commands."""
    for action in parser._actions:
        for choice in getattr(action, "_choices_actions", ()):
            yield choice.dest, choice.help, action.choices[choice.dest]
            for name, summary, inner in subcommands(action.choices[choice.dest]):
                yield f"{choice.dest} {name}", summary, inner


def spelling(action: argparse.Action) -> str:
    """Return an argument as it is typed. Unlike argparse's own, this is the same in every Python."""
    value = "{" + ",".join(action.choices) + "}" if action.choices else action.metavar or action.dest.upper()
    if action.option_strings:
        return action.option_strings[-1] + ("" if action.nargs == 0 else f" {value}")
    return {"?": f"[{value}]", "+": f"{value}..."}.get(action.nargs, value)


def commands_page() -> str:
    """Return the text of commands.md."""
    commands = list(subcommands(build_parser()))
    lines = [COMMANDS, "| command | purpose |", "|---|---|"]
    lines += [f"| [`{name}`]({anchor(name)}) | {cell(summary)} |" for name, summary, _ in commands]
    for name, _, parser in commands:
        description = re.sub(r"`([^`]*)`|(--[a-z-]+)", r"`\1\2`", parser.description.strip())
        lines += ["", f"{'###' if ' ' in name else '##'} {name}", "", description]
        actions = [one for one in parser._actions if one.dest != "help" and one.nargs != argparse.PARSER]
        actions.sort(key=lambda one: (bool(one.option_strings), not one.required))
        needed = [one for one in actions if one.required or not one.option_strings]
        if actions:
            usage = [name, *map(spelling, needed), *["[OPTIONS]"] * (needed != actions)]
            lines += ["", "```text", f"parl-agents {' '.join(usage)}", "```"]
            lines += ["", "| argument | meaning |", "|---|---|"]
            lines += [f"| `{spelling(one)}` | {cell(one.help or '')} |" for one in actions]
        if parser.epilog:
            examples = textwrap.dedent(parser.epilog.strip().removeprefix("examples:")).strip()
            lines += ["", "```sh", examples, "```"]
    return "\n".join(lines) + "\n"


def audience(algorithms: set[str]) -> str:
    """Name the algorithms that have a setting, by their family where all of it does."""
    if algorithms == set(recipes.algorithms()):
        return ""
    names = []
    for family, base in FAMILIES.items():
        members = {one for one in recipes.algorithms() if issubclass(recipes.of(one).settings_class, base)}
        if members <= algorithms:
            names, algorithms = [*names, family], algorithms - members
    text = ", ".join([*names, *sorted(map(str.upper, algorithms))])
    return f"*{text[0].upper()}{text[1:]}:* "


def settings_page() -> str:
    """Return the text of settings.md. A setting has a row for each default and meaning that it has."""
    variants: dict[str, dict[tuple[str, str], set[str]]] = {}
    for algorithm in recipes.algorithms():
        for group in recipes.of(algorithm).groups.values():
            for name, field in group.model_fields.items():
                default = json.dumps(field.get_default(call_default_factory=True, validated_data={}))
                values = getattr(field.annotation, "__args__", ())
                meaning = cell(field.description)
                if all(isinstance(one, str) for one in values) and any(
                    f"`{one}`" not in meaning for one in values
                ):
                    meaning += f" The choices are {', '.join(f'`{one}`' for one in values)}."
                variants.setdefault(name, {}).setdefault((default.strip('"'), meaning), set()).add(algorithm)
    if odd := variants.keys() ^ " ".join(TOPICS.values()).split():
        raise ValueError(f"Add these settings to TOPICS in {__file__}, or remove them: {sorted(odd)}.")

    lines = [SETTINGS, "**Topics:** " + " ·\n".join(f"[{topic}]({anchor(topic)})" for topic in TOPICS)]
    for topic, names in TOPICS.items():
        lines += ["", f"## {topic}", "", "| setting | default | meaning |", "|---|---|---|"]
        for name in names.split():
            for (default, meaning), algorithms in sorted(variants[name].items(), key=lambda v: -len(v[1])):
                lines.append(f"| `{name}` | `{default}` | {audience(algorithms)}{meaning} |")
    return "\n".join(lines) + "\n"


PAGES = {"commands.md": commands_page, "settings.md": settings_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(__file__).parent / "reference" / file).write_text(page(), encoding="utf-8")
