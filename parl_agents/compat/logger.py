"""The counterpart of `parl.utils.logger`. It logs to standard output, and after `set_dir` to `log.log`."""

from __future__ import annotations

import logging
import os
import sys
from pathlib import Path

_FORMAT = logging.Formatter("[%(asctime)s %(filename)s:%(lineno)d] %(message)s", "%m-%d %H:%M:%S")
_log = logging.Logger(__name__, logging.DEBUG)
_folder: str | None = None

debug, info, warning, warn, error = _log.debug, _log.info, _log.warning, _log.warning, _log.error
exception, critical, set_level, setLevel = _log.exception, _log.critical, _log.setLevel, _log.setLevel
DEBUG, INFO, WARNING = logging.DEBUG, logging.INFO, logging.WARNING
ERROR, CRITICAL, remove_handler = logging.ERROR, logging.CRITICAL, _log.removeHandler


def set_dir(dirname: str | os.PathLike[str]) -> None:
    """Log to this folder from now on. What it already holds is kept."""
    global _folder
    os.makedirs(_folder := os.fspath(dirname), exist_ok=True)
    for earlier in [one for one in _log.handlers if isinstance(one, logging.FileHandler)]:
        _log.removeHandler(earlier)
        earlier.close()
    _add(logging.FileHandler(Path(_folder, "log.log"), encoding="utf-8"))


def auto_set_dir(action: str | None = None) -> str:
    """Log to `train_log/SCRIPT`, and return that folder. Its contents are kept, whatever the `action`."""
    set_dir(folder := os.path.join("train_log", Path(sys.argv[0]).stem))
    return folder


def get_dir() -> str | None:
    """Return the folder of the log, or None."""
    return _folder


def add_stdout_handler() -> logging.Handler:
    """Log to standard output too, and return the handler."""
    return _add(logging.StreamHandler(sys.stdout))


def _add(handler: logging.Handler) -> logging.Handler:
    handler.setFormatter(_FORMAT)
    _log.addHandler(handler)
    return handler


add_stdout_handler()
