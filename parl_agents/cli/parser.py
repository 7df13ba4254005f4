"""The arguments and flags of each command."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

import parl_agents
from parl_agents.cli import commands
from parl_agents.cli.help import CLUSTER_ACTIONS, COMMANDS, PROGRAM, Help
from parl_agents.errors import unknown

_Parser = argparse.ArgumentParser
_SETTING_HELP = {
    "steps": ("N", "environment steps to train for, such as 500k or 2M"),
    "minutes": ("M", "stop early after M minutes"),
    "until_return": ("R", "stop early once the mean return of the last 20 episodes reaches R"),
    "preset": ("NAME,...", "use published settings: paper, cleanrl, machado or atari100k"),
    "seed": ("S", "the random seed (default: 0)"),
    "actors": ("N", "worker processes that step the environments, or 0 to use none"),
}
_POLICY = "a run folder, a function as module:function, or the word random"
_ENV = "a Gymnasium or PettingZoo id, module:Id, or your own as module:Class or module:function"
_ENV_KEYS = "change a setting of the environment, such as env_kwargs.split=test"


class Parser(argparse.ArgumentParser):
    """A parser that answers an unknown flag with the usage of its own command, and with a hint."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **keywords)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        arguments, rest = super().parse_known_args(args, namespace)
        # Before Python 3.12, argparse loses an optional argument after a flag, as in ALGO --seed 1 ENV.
        for action in self._actions:
            is_open = action.nargs == "?" and getattr(arguments, action.dest) is None
            if is_open and rest and not rest[0].startswith("-") and "=" not in rest[0]:
                setattr(arguments, action.dest, rest.pop(0))
        if rest:
            self.error(self._complaint(next((word for word in rest if word.startswith("-")), rest[0])))
        return arguments, rest

    def _complaint(self, word: str) -> str:
        flags = [flag for action in self._actions for flag in action.option_strings]
        if not word.startswith("-"):
            if "=" in word and "--set" in flags:
                return f"Unexpected argument {word!r}. If it is a setting, write --set {word}."
            return (
                f"Unexpected argument {word!r}. Each flag takes one value, in the form that is shown above."
            )
        flag = word.partition("=")[0]
        name, message = flag.lstrip("-").replace("-", "_"), str(unknown("flag", flag, flags, most_listed=0))
        if name.upper() in (action.metavar for action in self._actions if not action.option_strings):
            return f"Unknown flag {flag!r}. Give {name.upper()} without a flag, as shown above."
        if "--set" in flags and f"--{name.replace('_', '-')}" not in flags:
            return f"{message} If it is a setting, write --set {name}=VALUE."
        return message


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the `parl-agents` command."""
    parser = Parser(prog="parl-agents", **PROGRAM.keywords())
    parser.add_argument("--version", action="version", version=parl_agents.__version__)
    command = _add_commands(parser, COMMANDS, title="commands", metavar="COMMAND")
    _add_training(command)
    _add_evaluating(command)
    _add_writing(command)
    _add_experiments(command)
    command["doctor"].set_defaults(command=commands.tool("tools.doctor", "doctor"))
    command["doctor"].add_argument("env", metavar="ENV", nargs="?", help=f"the environment to check: {_ENV}")
    _add_cluster_actions(command["cluster"])
    return parser


def build_script_parser(description: str | None, env: Any) -> argparse.ArgumentParser:
    """Return the parser of a script that calls `train_with_flags`."""
    parser = Parser(description=description)
    parser.add_argument("--env", help=f"the environment (default: {env})".replace("%", "%%"))
    _add_folders(parser)
    parser.add_argument("--save", metavar="FILE", help="also write the final weights to this file")
    _add_settings(parser, "the script's", *commands.SETTING_FLAGS)
    return parser


def _add_commands(parser: _Parser, helps: dict[str, Help], **keywords: Any) -> dict[str, _Parser]:
    subparsers = parser.add_subparsers(required=True, **keywords)
    # No abbreviations: a flag added later would break the scripts that used one.
    return {
        name: subparsers.add_parser(name, help=one.summary, allow_abbrev=False, **one.keywords())
        for name, one in helps.items()
    }


def _add_training(command: dict[str, _Parser]) -> None:
    train = command["train"]
    train.set_defaults(command=commands.train)
    _add_folders(train)
    train.add_argument("--seeds", metavar="S,S,...", help="train one run for each seed, in DIR/seed-S")
    _add_new_run(train, *commands.SETTING_FLAGS)

    resume = command["resume"]
    resume.set_defaults(command=commands.resume)
    resume.add_argument("dir", metavar="DIR", help="a run folder, or the folder of `train --seeds`")
    resume.add_argument("--dataset", metavar="PATH", help="the new path of the run's dataset, if it moved")
    _add_trust(resume)
    _add_settings(resume, "the run's", "steps", "minutes", "until_return", "actors")

    recipes = command["recipes"]
    recipes.set_defaults(command=commands.recipes)
    _add_task(recipes)
    recipes.add_argument("--preset", metavar="NAME,...", help=f"with ENV, {_SETTING_HELP['preset'][1]}")


def _add_evaluating(command: dict[str, _Parser]) -> None:
    evaluate = command["eval"]
    evaluate.set_defaults(command=commands.tool("tools.eval", "eval"))
    _add_policy(evaluate)
    _add_playing(evaluate, episodes=10)

    compare = command["compare"]
    compare.set_defaults(command=commands.tool("tools.compare", "command"))
    compare.add_argument("policies", metavar="[NAME=]POLICY", nargs="+", help=f"{_POLICY}; NAME labels it")
    compare.add_argument("--env", metavar="ENV", help="the environment (default: that of the runs)")
    compare.add_argument("--out", metavar="FILE", help="also plot the result to this .png, .svg or .pdf file")
    _add_loading(compare)
    _add_playing(compare, episodes=50)

    estimate = command["estimate"]
    estimate.set_defaults(command=commands.tool("tools.estimate", "command"))
    add = estimate.add_argument
    add("policy", metavar="POLICY", help=_POLICY)
    add("dataset", metavar="DATASET", nargs="?", help="the logged episodes (default: the run's dataset)")
    add("--dataset", dest="dataset_flag", metavar="PATH", help="another way to give DATASET")
    add("--gamma", metavar="G", help="the discount factor (default: the run's, or else 0.99)")
    add("--horizon", metavar="N", help="count only the first N steps of an episode (default: all)")
    add("--config", metavar="FILE", help="a YAML or JSON file with dataset, columns, the spaces or gamma")
    _add_loading(estimate)
    _add_acting(estimate, "describe the dataset with columns.ROLE, observation_space or action_space")

    for printing in (evaluate, compare, estimate):
        printing.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _add_writing(command: dict[str, _Parser]) -> None:
    video = command["video"]
    video.set_defaults(command=commands.tool("tools.video", "video"))
    video.add_argument("dir", metavar="DIR", help="the run folder")
    _add_out(video, "FILE", "the .mp4 or .gif file to write")
    video.add_argument(
        "--seconds", metavar="S", default=120, help="the video's maximum length (default: 120)"
    )
    _add_loading(video)
    _add_playing(video, episodes=1)

    export = command["export"]
    export.set_defaults(command=commands.tool("tools.export", "export"))
    export.add_argument("dir", metavar="DIR", help="the run folder")
    _add_out(export, "FILE", "the file to write: .onnx for ONNX, or .json for Paddle")
    export.add_argument("--policy", metavar="NAME", help="export one policy of several (default: all)")
    _add_loading(export)

    record = command["record"]
    record.set_defaults(command=commands.tool("tools.record", "command"))
    record.add_argument("--steps", metavar="N", required=True, help="the number of steps, such as 20k")
    _add_out(record, "DIR", "a new folder for the dataset")
    _add_policy(record)
    _add_acting(record)


def _add_experiments(command: dict[str, _Parser]) -> None:
    command["plot"].set_defaults(command=commands.tool("tools.plot", "plot"))
    add = command["plot"].add_argument
    add("dirs", metavar="DIR", nargs="+", help="a run folder, or any folder with runs below it")
    _add_out(command["plot"], "FILE", "the .png or .svg file to write")
    add("--x", choices=("steps", "time"), default="steps", help="the x-axis (default: steps)")
    add(
        "--y",
        metavar="KEY",
        action="append",
        help="the metric to plot, such as return, length or eval_return; may be repeated "
        "(default: return, and each metric from info)",
    )
    add("--health", action="store_true", help="plot one run's losses, entropy, policy lag and use of time")

    command["tune"].set_defaults(command=commands.tune)
    add = command["tune"].add_argument
    _add_out(command["tune"], "DIR", "the folder for the search's database and best.yaml")
    add("--trials", metavar="N", default=30, help="the total number of trials (default: 30)")
    add("--runs", metavar="N", default=1, help="the number of seeds in each trial (default: 1)")
    add("--space", metavar="FILE", help="a YAML file with the search space (default: the recipe's)")
    _add_new_run(command["tune"], "steps", "preset", "actors")

    command["study"].set_defaults(command=commands.tool("tools.study", "study"))
    add = command["study"].add_argument
    add("file", metavar="FILE", help="a YAML file with algorithms, envs, seeds, settings and variants")
    _add_out(command["study"], "DIR", "the folder for the runs")
    add(
        "--jobs",
        metavar="N",
        help="the number of runs at a time, or 0 to train them in this process "
        "(default: as many as cores and memory allow)",
    )
    _add_trust(command["study"])
    _add_settings(command["study"], "the file's")

    command["report"].set_defaults(command=commands.tool("tools.report", "report"))
    add = command["report"].add_argument
    add("dirs", metavar="DIR", nargs="+", help="a study, a run folder, or any folder with runs below it")
    _add_out(command["report"], "DIR", "the folder for the tables and figures")
    add("--y", metavar="KEY", help="the metric that scores a run, such as eval_return (default: return)")
    add("--steps", metavar="N", help="score the runs at this step (default: the end of the shortest run)")
    add("--episodes", metavar="N", help="average each score over the last N episodes (default: 20)")
    add("--baselines", metavar="FILE", help="a YAML file of lines `TASK: [LOW, HIGH]` that normalise scores")


def _add_cluster_actions(cluster: _Parser) -> None:
    actions = _add_commands(cluster, CLUSTER_ACTIONS, title="actions", metavar="ACTION")
    for name, action in actions.items():
        action.set_defaults(command=commands.tool("cluster.commands", name))
    start, join, status = actions["start"], actions["join"], actions["status"]
    cpus, master = "the number of CPUs to offer (default: all)", "the master's address"
    start.add_argument("--port", metavar="PORT", default=8010, help="the master's port (default: 8010)")
    start.add_argument("--cpus", metavar="N", help=f"{cpus}; 0 starts only the master")
    join.add_argument("master", metavar="HOST:PORT", help=master)
    join.add_argument("--cpus", metavar="N", help=cpus)
    status.add_argument("master", metavar="HOST:PORT", nargs="?", help=f"{master} (default: this host's)")
    for action, usual in [(start, "that of the default route"), (join, "the one that reaches the master")]:
        add = action.add_argument
        add("--address", metavar="IP", help=f"the address to listen on and announce (default: {usual})")
        add("--foreground", action="store_true", help="stay in the foreground until Ctrl-C or SIGTERM")
    for action in (start, join, status):
        awaited = "the address and the port" if action is start else "the master"
        action.add_argument(
            "--wait", metavar="SECONDS", default=0, help=f"how long to wait for {awaited} (default: 0)"
        )
        _add_key(action, "key")


def _add_task(parser: _Parser) -> None:
    algorithm = "an algorithm such as ppo, dqn or sac (`recipes` lists them), or your own as module:Class"
    parser.add_argument("algorithm", metavar="ALGO", nargs="?", help=algorithm)
    parser.add_argument("env", metavar="ENV", nargs="?", help=f"{_ENV}; several tasks as ENV,ENV")


def _add_new_run(parser: _Parser, *settings: str) -> None:
    _add_task(parser)
    add = parser.add_argument
    add("--dataset", metavar="PATH", help="a dataset to learn from: CSV, Parquet, Minari, .npz or HDF5")
    add(
        "--model",
        metavar="MODULE:NAME",
        help="your own model, as a class or function that takes (observation_space, action_space)",
    )
    add("--config", metavar="FILE", help="a YAML or JSON file of settings, such as a run's config.yaml")
    _add_trust(parser)
    _add_settings(parser, "the recipe's", *settings)


def _add_folders(parser: _Parser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--init-from",
        metavar="PATH",
        help="start from the weights of a run folder, a checkpoint or an agent.save file",
    )


def _add_out(parser: _Parser, metavar: str, description: str) -> None:
    parser.add_argument("--out", metavar=metavar, required=True, help=description)


def _add_settings(parser: _Parser, whose: str, *names: str) -> None:
    """Add the flags of the settings `names`, whose defaults are `whose`, and those of the cluster."""
    group = parser.add_argument_group("settings", f"A setting that you do not give keeps {whose} value.")
    for name in names:
        metavar, description = _SETTING_HELP[name]
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=description)
    _add_set(group, "change a setting, such as gamma=0.98 or env_kwargs.g=9.8")
    group = parser.add_argument_group("cluster")
    group.add_argument("--cluster", metavar="HOST:PORT", help="run on the cluster of this master")
    _add_key(group, "cluster_key")
    group.add_argument(
        "--files",
        dest="cluster_files",
        metavar="PATTERN",
        action="append",
        help="data files to send to the cluster with your code; may be repeated",
    )


def _add_set(parser: Any, description: str) -> None:
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help=f"{description}; may be repeated"
    )


def _add_key(parser: Any, dest: str) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--key", dest=dest, metavar="FILE", help="the cluster's key file (default: that of `cluster start`)")
    add(
        "--no-key",
        dest=dest,
        action="store_const",
        const=False,
        help="use a cluster without a key, on which anyone who reaches its ports can run code",
    )


def _add_policy(parser: _Parser) -> None:
    parser.add_argument("policy", metavar="POLICY", help=_POLICY)
    parser.add_argument("env", metavar="ENV", nargs="?", help="the environment (default: the run's)")
    _add_loading(parser)


def _add_loading(parser: _Parser) -> None:
    parser.add_argument("--best", action="store_true", help="use the best checkpoint (default: the latest)")
    _add_trust(parser)


def _add_trust(parser: _Parser) -> None:
    description = "let someone else's run use the code, files and hosts that it refers to"
    parser.add_argument("--trust", action="store_true", help=description)


def _add_playing(parser: _Parser, episodes: int) -> None:
    add = parser.add_argument
    add("--episodes", metavar="N", default=episodes, help=f"the number of episodes (default: {episodes})")
    _add_acting(parser)
    add(
        "--opponent",
        metavar="WHO",
        help="the opponent in a turn-based game: random, self, module:function or a run folder "
        "(default: as in the run's evaluations)",
    )


def _add_acting(parser: _Parser, keys: str = _ENV_KEYS) -> None:
    parser.add_argument("--seed", metavar="S", default=0, help=_SETTING_HELP["seed"][1])
    parser.add_argument("--stochastic", action="store_true", help="sample actions (default: act greedily)")
    _add_set(parser, keys)
