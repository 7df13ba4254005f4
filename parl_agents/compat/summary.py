"""`parl.utils.summary`: TensorBoard's files, in the logger's folder."""

from __future__ import annotations

import functools
from typing import Any

from parl_agents.compat import logger


def add_scalar(*arguments: Any, **keywords: Any) -> None:
    _writer().add_scalar(*arguments, **keywords)


def add_histogram(*arguments: Any, **keywords: Any) -> None:
    _writer().add_histogram(*arguments, **keywords)


def flush() -> None:
    _writer().flush()


def close() -> None:
    _writer().close()


def _writer() -> Any:
    return _writer_in(logger.get_dir() or logger.auto_set_dir())


@functools.cache
def _writer_in(folder: str) -> Any:
    from tensorboardX import SummaryWriter

    return SummaryWriter(folder, flush_secs=5)
