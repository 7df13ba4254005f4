"""The `parl-agents` command. Each subcommand imports what it needs, so `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import parl_agents
from parl_agents.errors import InputError, TrainingError

_SETTING_FLAGS = {
    "steps": ("N", "environment steps, such as 500k or 2M"),
    "minutes": ("M", "stop early after this long"),
    "until_return": ("R", "stop early once the last 20 episodes have this mean return"),
    "preset": ("NAME,...", "published settings: paper, cleanrl, machado, atari100k"),
    "seed": ("S", "default: 0"),
    "actors": ("N", "worker processes; 0 stays in one process"),
    "cluster": ("HOST:PORT", "an xparl master, on whose cluster the actors run"),
    "cluster_key": ("FILE", "the cluster's key file (default: the one that `cluster start` makes)"),
    "cluster_files": ("PATTERN", "data files to send to the cluster with the code; may be repeated"),
}
_NO_SETTINGS = {"out", "quiet", "callback", "trust"}
"""These are arguments of `train`, but no settings."""
_NAMING_FLAGS = ("algorithm", "env", "model", "init_from", "dataset")
_POLICY = "a run's DIR, module:function, or random"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its status: 0 done, 1 a failed run, 2 bad input, 130 interrupted."""
    return _run(_parser().parse_args(argv), is_program=argv is None)


def train_with_flags(algorithm: Any, env: Any, **defaults: Any) -> None:
    """Call `train` with a script's arguments, and with the flags of its command line over them."""

    def train(arguments: argparse.Namespace) -> None:
        save = arguments.save and Path(arguments.save).expanduser().absolute()
        others = {key: defaults.pop(key) for key in defaults.keys() & _NO_SETTINGS}
        settings = _settings(arguments, defaults | {"env": env}, "env", "init_from", "out")
        run = parl_agents.train(**others | {"algorithm": algorithm} | settings)
        if save:
            run.agent.save(save)

    parser = argparse.ArgumentParser(
        description=sys.modules["__main__"].__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(command=train)
    parser.add_argument("--env", help=f"default: {env}")
    _add_settings(parser, *_SETTING_FLAGS)
    _add_folders(parser)
    parser.add_argument("--save", metavar="FILE", help="also write the final weights to this file")
    if status := _run(parser.parse_args(), is_program=True):
        sys.exit(status)


def _run(arguments: argparse.Namespace, is_program: bool) -> int:
    if is_program and isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For `module:name`, as under `python -m`.
    try:
        with _plain_warnings():
            arguments.command(arguments)
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        if not is_program or interrupt.args:
            return 130
        # A shell ends its loop only if the command dies of SIGINT. Python does so after it has cleaned up.
        sys.excepthook = lambda *_: None
        raise
    except (Exception, SystemExit):  # An environment's `sys.exit()` is no success.
        traceback.print_exc()
        return 1
    return 0


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print warnings without file and line, and not through the root logger, which Paddle reformats."""
    logger = logging.getLogger("parl_agents")
    logger.propagate, usual = False, warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    finally:
        logger.propagate, warnings.formatwarning = True, usual


def _train(arguments: argparse.Namespace) -> None:
    with _new_settings(arguments) as settings:
        if arguments.seeds is None:
            parl_agents.train(**settings, out=arguments.out, trust=arguments.trust)
            return
        from parl_agents.tools import seed_group

        if arguments.seed is not None:
            raise InputError("Give --seed or --seeds, not both.")
        seed_group.train(settings, arguments.seeds.split(","), arguments.out, arguments.trust)


@contextlib.contextmanager
def _new_settings(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the settings of a new run. An error about one from the config file then names the file."""
    from parl_agents.config import config_file
    from parl_agents.storage import migrations
    from parl_agents.storage.run_folder import RunFolder
    from parl_agents.storage.stored_run import StoredRun

    from_file, is_of_run = {}, False
    if arguments.config:
        file = Path(arguments.config).absolute()
        folder = RunFolder(file.parent)
        is_of_run = file == folder.config and (folder.checkpoints.exist() or folder.metrics.exists())
        from_file = (
            StoredRun(folder).settings
            if is_of_run
            else migrations.settings(config_file.read(arguments.config))
        )
    settings = _settings(arguments, from_file, *_NAMING_FLAGS)
    if is_of_run:
        _check_trust(arguments, folder.root, from_file, settings)
    if settings.get("dataset"):
        settings["env"] = settings.get("env") or "none"
    if not (settings.get("algorithm") and settings.get("env")):
        lacking = "environment" if settings.get("algorithm") else "algorithm"
        raise InputError(
            f"No {lacking} was given. A run needs ALGO and ENV, on the command line or in the config."
        )
    try:
        yield settings
    except InputError as error:
        words = set(re.findall(r"\w+", str(error)))
        if any(key in words and settings.get(key) == value for key, value in from_file.items()):
            raise InputError(f"{arguments.config}: {error}") from None
        raise


def _check_trust(
    arguments: argparse.Namespace, folder: Path, from_file: dict[str, Any], settings: dict[str, Any]
) -> None:
    """A config in a run's `folder` is as trusted as that run. Any other is the user's own, like a script."""
    from parl_agents.config.trust import ENV_ARGUMENTS, Trust, names_code

    given = _settings(arguments, {}, *_NAMING_FLAGS)
    # `--set env_kwargs.KEY=VALUE` gives one entry anew, and the others still come from the file.
    anew = [key for key in given if given[key] == settings[key]]
    anew += [f"{key}.{entry}" for key in given if isinstance(given[key], dict) for entry in given[key]]
    anew += ENV_ARGUMENTS * names_code(given.get("env"))
    Trust.of(from_file, folder, arguments.trust).without(*anew).check_all()


def _resume(arguments: argparse.Namespace) -> None:
    from parl_agents.storage.stored_run import StoredRun
    from parl_agents.tools import seed_group, study_index

    settings, run = _settings(arguments, {}, "dataset"), StoredRun(arguments.dir)
    if (run.folder.root / study_index.FILE).exists():
        raise InputError(
            f"{arguments.dir} holds a study. To go on, run its `parl-agents study` command again."
        )
    for key in sorted(settings.keys() & {"algorithm", "env", "model", "fixed_agents", "run"}):
        if not run.exists() or settings[key] != run.settings.get(key, ...):
            raise InputError(f"{key} cannot change within a run.")
    if seed_group.is_group(arguments.dir):
        seed_group.resume(arguments.dir, settings, arguments.trust)
    else:
        parl_agents.resume(arguments.dir, trust=arguments.trust, **settings)


def _settings(arguments: argparse.Namespace, from_file: dict[str, Any], *flags: str) -> dict[str, Any]:
    """Merge the settings: flags override `--set`, which overrides the file."""
    from parl_agents.config import config_file

    settings = config_file.with_assignments(from_file, arguments.set)
    if misplaced := sorted(settings.keys() & _NO_SETTINGS):
        raise InputError(f"Unknown setting {misplaced[0]!r}.")
    given = {name: getattr(arguments, name, None) for name in (*flags, *_SETTING_FLAGS)}
    return settings | {name: value for name, value in given.items() if value is not None}


def _recipes(arguments: argparse.Namespace) -> None:
    from parl_agents.config import config_file, recipes

    if arguments.env:
        from parl_agents.training.planning import plan

        preset = {"preset": arguments.preset} if arguments.preset else {}
        print(config_file.dumps(plan(arguments.algorithm, arguments.env, None, preset)[0].flat()), end="")
    elif arguments.algorithm:
        print(config_file.dumps(recipes.of(arguments.algorithm).sections), end="")
    else:
        for algorithm in recipes.algorithms():
            print(f"{algorithm:<10} {', '.join(recipes.of(algorithm).sections)}")


def _tune(arguments: argparse.Namespace) -> None:
    from parl_agents.tools.tune import tune

    with _new_settings(arguments) as settings:
        if settings["env"] == "none":
            raise InputError("tune scores a policy by playing it, so it needs ENV.")
        settings.pop("seed", None)
        counts = {"trials": arguments.trials, "seeds": arguments.runs}
        tune(settings, arguments.out, arguments.space, arguments.trust, **counts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parl-agents", description="Deep reinforcement learning on PaddlePaddle."
    )
    parser.add_argument("--version", action="version", version=parl_agents.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, description: str) -> argparse.ArgumentParser:
        # No abbreviations: a flag added later would break the scripts that used one.
        subparser = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        subparser.set_defaults(command=function)
        return subparser

    train = command("train", _train, "train an agent")
    _add_new_run(train, *_SETTING_FLAGS)
    _add_folders(train)
    train.add_argument("--seeds", metavar="S,S,...", help="a run for each, in DIR/seed-S")

    resume = command("resume", _resume, "go on with a run; --steps is a new total")
    resume.add_argument("dir", metavar="DIR", help="the run folder, or that of a --seeds group")
    resume.add_argument("--dataset", metavar="PATH", help="where the run's dataset has moved to")
    _add_trust(resume)
    _add_settings(resume, *(name for name in _SETTING_FLAGS if name not in ("seed", "preset")))

    tune = command("tune", _tune, "search for good settings, and write them as a config")
    _add_new_run(tune, "steps", "preset", "actors", "cluster", "cluster_key", "cluster_files")
    tune.add_argument(
        "--out", metavar="DIR", required=True, help="for study.db and best.yaml; a search there goes on"
    )
    tune.add_argument("--trials", metavar="N", default=30, help="in all (default: 30)")
    tune.add_argument("--runs", metavar="N", default=1, help="seeds for each trial (default: 1)")
    tune.add_argument("--space", metavar="FILE", help="the settings to search (default: the algorithm's)")

    recipes = command("recipes", _recipes, "list the recipes, or print one, or the config for an environment")
    _add_task(recipes)
    recipes.add_argument("--preset", metavar="NAME,...", help=_SETTING_FLAGS["preset"][1])
    _add_tools(command)
    return parser


def _add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--init-from",
        metavar="PATH",
        help="begin with the weights of a run, a checkpoint or an agent.save file",
    )


def _add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "algorithm", metavar="ALGO", nargs="?", help="such as ppo (`recipes` lists them), or module:Class"
    )
    parser.add_argument(
        "env",
        metavar="ENV",
        nargs="?",
        help="a Gymnasium or PettingZoo id, module:Id, or module:callable; several as ENV,ENV",
    )


def _add_new_run(parser: argparse.ArgumentParser, *flags: str) -> None:
    _add_task(parser)
    _add_settings(parser, *flags)
    _add_trust(parser)
    parser.add_argument("--dataset", metavar="PATH", help="stored steps: CSV, Parquet, Minari, .npz or HDF5")
    parser.add_argument(
        "--model", metavar="MODULE:NAME", help="a factory (observation_space, action_space) -> Model"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="settings in YAML or JSON, such as a run's config.yaml"
    )


def _add_settings(parser: argparse.ArgumentParser, *flags: str) -> None:
    for name in flags:
        if name == "cluster_key":
            _add_key(parser, name)
            continue
        metavar, description = _SETTING_FLAGS[name]
        flag = name.removeprefix("cluster_").replace("_", "-")
        action = "append" if name == "cluster_files" else "store"
        parser.add_argument(f"--{flag}", dest=name, action=action, metavar=metavar, help=description)
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="one setting; may be repeated"
    )


def _add_key(parser: argparse.ArgumentParser, dest: str) -> None:
    either, (metavar, description) = parser.add_mutually_exclusive_group(), _SETTING_FLAGS["cluster_key"]
    either.add_argument("--key", dest=dest, metavar=metavar, help=description)
    either.add_argument(
        "--no-key",
        dest=dest,
        action="store_const",
        const=False,
        help="for a cluster without a key, whose ports run any code that is sent to them",
    )


def _add_tools(command: Callable[[str, Any, str], argparse.ArgumentParser]) -> None:
    def tool(name: str, description: str, module: str = "") -> argparse.ArgumentParser:
        """Add a command that passes its arguments to the function of its name, or to that of its `action`."""

        def call(arguments: argparse.Namespace) -> None:
            given = {key: value for key, value in vars(arguments).items() if key != "command"}
            home = importlib.import_module(f"parl_agents.{module or f'tools.{name}'}")
            getattr(home, given.pop("action", name))(**given)

        return command(name, call, description)

    evaluate = tool("eval", "play whole episodes with a run, a function or random actions")
    _add_policy(evaluate)
    _add_playing(evaluate, episodes=10)

    compare = tool("compare", "play several policies on the same episodes, and give their differences")
    compare.set_defaults(action="command")
    compare.add_argument("policies", metavar="[NAME=]POLICY", nargs="+", help=_POLICY)
    compare.add_argument("--env", metavar="ENV", help="default: the runs'")
    compare.add_argument("--out", metavar="FILE", help="a plot: .png, .svg or .pdf")
    _add_loading(compare)
    _add_playing(compare, episodes=50)

    estimate = tool("estimate", "estimate a policy's value from logs, without a simulator")
    estimate.set_defaults(action="command")
    estimate.add_argument("policy", metavar="POLICY", help=_POLICY)
    estimate.add_argument("dataset", metavar="DATASET", nargs="?", help="the logs (default: the run's)")
    estimate.add_argument("--dataset", dest="dataset_flag", metavar="PATH", help="the same")
    estimate.add_argument("--gamma", metavar="G", help="the discount (default: the run's, or 0.99)")
    estimate.add_argument("--horizon", metavar="N", help="count only the first N steps")
    estimate.add_argument("--config", metavar="FILE", help="for columns, the spaces, dataset and gamma")
    _add_loading(estimate)
    _add_acting(estimate, "columns.ROLE, observation_space or action_space")
    for printing in (evaluate, compare, estimate):
        printing.add_argument("--json", action="store_true", help="print one JSON object")

    video = tool("video", "record a trained agent")
    _add_checkpoint(video)
    _add_playing(video, episodes=1)
    video.add_argument("--out", metavar="FILE", required=True, help=".mp4 or .gif")
    video.add_argument("--seconds", metavar="S", default=120, help="the longest that it gets (default: 120)")

    export = tool("export", "write a policy as ONNX or as a Paddle inference model")
    _add_checkpoint(export)
    export.add_argument("--out", metavar="FILE", required=True, help=".onnx, or .json for Paddle")
    export.add_argument("--policy", metavar="NAME", help="of several, only this one")

    record = tool("record", "write a Minari dataset from a run, a function or random play")
    record.set_defaults(action="command")
    _add_policy(record)
    record.add_argument("--steps", metavar="N", required=True)
    record.add_argument("--out", metavar="DIR", required=True)
    _add_acting(record)

    plot = tool("plot", "draw learning curves, with seeds grouped")
    plot.add_argument("dirs", metavar="DIR", nargs="+", help="a run folder, or a folder of them")
    plot.add_argument("--out", metavar="FILE", required=True, help=".png or .svg")
    plot.add_argument("--x", choices=("steps", "time"), default="steps", help="default: steps")
    plot.add_argument(
        "--y", metavar="KEY", action="append", help="return, length, info/KEY or any metric; may be repeated"
    )
    plot.add_argument("--health", action="store_true", help="one run's losses, entropy, lag and use of time")

    study = tool("study", "train each algorithm, environment, variant and seed of one file")
    study.add_argument(
        "file", metavar="FILE", help="YAML with algorithms, envs, seeds, settings and variants"
    )
    study.add_argument("--out", metavar="DIR", required=True, help="for the runs; a study there goes on")
    study.add_argument(
        "--jobs",
        metavar="N",
        help="runs side by side (default: as cores and memory allow); 0: in this process",
    )
    _add_settings(study, "cluster", "cluster_key", "cluster_files")
    _add_trust(study)

    report = tool("report", "compare runs over tasks and seeds, in tables and figures")
    report.add_argument("dirs", metavar="DIR", nargs="+", help="a study, a run, or any folder with runs")
    report.add_argument("--out", metavar="DIR", required=True, help="for CSV, Markdown, LaTeX, PNG and PDF")
    report.add_argument("--y", metavar="KEY", help="the score, such as eval_return (default: return)")
    report.add_argument("--steps", metavar="N", help="compare here (default: where the first run has ended)")
    report.add_argument("--episodes", metavar="N", help="a score is the mean of so many (default: 20)")
    report.add_argument("--baselines", metavar="FILE", help="YAML with `TASK: [LOW, HIGH]`, to normalise by")

    doctor = tool("doctor", "check the installation, and perhaps an environment")
    doctor.add_argument("env", metavar="ENV", nargs="?")
    _add_cluster(tool("cluster", "run an xparl cluster", "cluster.commands"))


def _add_playing(parser: argparse.ArgumentParser, episodes: int) -> None:
    parser.add_argument("--episodes", metavar="N", default=episodes, help=f"default: {episodes}")
    _add_acting(parser)
    parser.add_argument(
        "--opponent",
        metavar="WHO",
        help="in a turn-based game: random, self, module:function, or a run's DIR",
    )


def _add_acting(
    parser: argparse.ArgumentParser, keys: str = "a setting of the environment, such as env_kwargs.split=test"
) -> None:
    parser.add_argument("--seed", metavar="S", default=0, help="default: 0")
    parser.add_argument("--stochastic", action="store_true", help="sample actions, rather than act greedily")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help=f"{keys}; may be repeated"
    )


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the run folder")
    _add_loading(parser)


def _add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help=_POLICY)
    parser.add_argument("env", metavar="ENV", nargs="?", help="default: the run's")
    _add_loading(parser)


def _add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    _add_trust(parser)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    description = "use the code, files and hosts that someone else's run names"
    parser.add_argument("--trust", action="store_true", help=description)


def _add_cluster(cluster: argparse.ArgumentParser) -> None:
    actions = cluster.add_subparsers(required=True, dest="action", metavar="ACTION")
    start, join, status, _ = (
        actions.add_parser(name, help=description, description=description, allow_abbrev=False)
        for name, description in {
            "start": "start a master on this host, and a worker",
            "join": "start a worker on this host, which comes back whenever it has lost the master",
            "status": "show the workers and their CPUs",
            "stop": "end what start and join began on this host",
        }.items()
    )
    start.add_argument("--port", metavar="PORT", default=8010, help="default: 8010")
    start.add_argument("--cpus", metavar="N", help="for actors (default: all); 0 starts only the master")
    join.add_argument("master", metavar="HOST:PORT")
    join.add_argument("--cpus", metavar="N", help="for actors (default: all)")
    status.add_argument("master", metavar="HOST:PORT", nargs="?", help="default: this host's")
    for action, usual in [(start, "that of the default route"), (join, "the one that faces the master")]:
        action.add_argument("--address", metavar="IP", help=f"to listen on and announce (default: {usual})")
        action.add_argument(
            "--foreground", action="store_true", help="stay until Ctrl-C or SIGTERM, and then end it all"
        )
    for action in (start, join, status):
        awaited = "the address and the port" if action is start else "the master"
        action.add_argument("--wait", metavar="SECONDS", default=0, help=f"wait this long for {awaited}")
        _add_key(action, "key")
