"""Warnings about an environment: each is given once, however many copies and steps cause it."""

from __future__ import annotations

import warnings


class WarnOnce:
    """While `silent` it only collects, as in a worker process, whose warnings the learner gives."""

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent
        self.messages: list[str] = []

    def __call__(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)
            if not self.silent:
                warnings.warn(message, stacklevel=2)
