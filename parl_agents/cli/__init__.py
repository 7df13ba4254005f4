"""The `parl-agents` command, and the same command line for a script of your own."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import parl_agents
from parl_agents.cli.commands import NOT_SETTINGS, merged_settings
from parl_agents.cli.parser import build_parser, build_script_parser
from parl_agents.errors import InputError, TrainingError

__all__ = ["main", "train_with_flags"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `parl-agents` command with the arguments `argv`, or with those of the command line.

    Returns:
        The exit status: 0 on success, 1 if a run failed, 2 for bad input, and 130 after Ctrl-C.
    """
    parser = build_parser()
    if not (sys.argv[1:] if argv is None else argv):
        parser.exit(2, parser.format_help())
    return _run(parser.parse_args(argv), is_program=argv is None)


def train_with_flags(algorithm: Any, env: Any, **defaults: Any) -> None:
    """Call `pa.train` from a script, and give that script a command line.

    The arguments are those of `pa.train`. Flags such as `--env`, `--steps`, `--out` and `--set` override
    them, and `--help` shows the script's docstring. If training fails, the script exits with status 1 or 2.
    """

    def train(arguments: argparse.Namespace) -> None:
        save = arguments.save and Path(arguments.save).expanduser().absolute()
        others = {key: defaults.pop(key) for key in defaults.keys() & NOT_SETTINGS}
        settings = merged_settings(arguments, defaults | {"env": env}, "env", "init_from", "out")
        run = parl_agents.train(**others | {"algorithm": algorithm} | settings)
        if save:
            run.agent.save(save)

    parser = build_script_parser(sys.modules["__main__"].__doc__, env)
    parser.set_defaults(command=train)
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
