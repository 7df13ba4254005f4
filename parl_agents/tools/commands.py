"""The arguments of the tools' commands. A tool itself loads only when it is called."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from typing import Any

AddCommand = Callable[[str, Any, str], argparse.ArgumentParser]


def add_tools(command: AddCommand) -> None:
    def tool(name: str, description: str) -> argparse.ArgumentParser:
        def call(arguments: argparse.Namespace) -> None:
            given = {key: value for key, value in vars(arguments).items() if key != "command"}
            getattr(importlib.import_module(f"{__package__}.{name}"), given.pop("action", name))(**given)

        return command(name, call, description)

    video = tool("video", "record a trained agent")
    add_playing(video, episodes=1)
    video.add_argument("--out", metavar="FILE", required=True, help=".mp4 or .gif")
    video.add_argument("--seconds", metavar="S", default=120, help="the longest that it gets (default: 120)")

    export = tool("export", "write a policy as ONNX or as a Paddle inference model")
    _add_checkpoint(export)
    export.add_argument("--out", metavar="FILE", required=True, help=".onnx, or .json for Paddle")
    export.add_argument("--policy", metavar="NAME", help="of several, only this one")

    plot = tool("plot", "draw learning curves, with seeds grouped")
    plot.add_argument("dirs", metavar="DIR", nargs="+", help="a run folder, or a folder of them")
    plot.add_argument("--out", metavar="FILE", required=True, help=".png or .svg")
    plot.add_argument("--x", choices=("steps", "time"), default="steps", help="default: steps")
    plot.add_argument("--health", action="store_true", help="one run's losses, entropy, lag and use of time")

    doctor = tool("doctor", "check the installation, and perhaps an environment")
    doctor.add_argument("env", metavar="ENV", nargs="?")
    _add_cluster(tool("cluster", "run an xparl cluster; its ports run any code that is sent to them"))


def add_playing(parser: argparse.ArgumentParser, episodes: int) -> None:
    _add_checkpoint(parser)
    parser.add_argument("--episodes", metavar="N", default=episodes, help=f"default: {episodes}")
    parser.add_argument("--seed", metavar="S", default=0, help="default: 0")
    parser.add_argument("--stochastic", action="store_true", help="sample actions, rather than act greedily")


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the run folder")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")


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
