"""The folder of a run, and the names of what it holds."""

from __future__ import annotations

import itertools
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from parl_agents.errors import InputError
from parl_agents.training import config_file
from parl_agents.training.checkpoints import Checkpoints
from parl_agents.training.config import Config
from parl_agents.training.files import write_atomic


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        names = ("config.yaml", "metrics.jsonl", "episodes.csv", "summary.json", "checkpoints")
        self._contents = [self.path / name for name in names]
        self._config, self.metrics, self.episodes, self._summary, checkpoints = self._contents
        self.checkpoints = Checkpoints(checkpoints)

    @staticmethod
    def for_new_run(out: str | os.PathLike[str] | None, algorithm: str, env: str) -> RunFolder:
        """`out` if it holds no run, or else by default a new name under `runs/`. Nothing is made yet."""
        if out is None:
            stem = re.sub(r"[^\w.]+", "-", f"{algorithm}-{env}-{time.strftime('%Y%m%d-%H%M%S')}")
            paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
            out = next(path for path in paths if not path.exists())
        folder = RunFolder(out)
        if any(path.exists() for path in folder._contents):
            raise folder._taken()
        if (
            nearest := next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
        ).is_file():
            raise InputError(f"Cannot make the run folder {folder.path}: {nearest} is a file.")
        return folder

    def create(self, config: Config) -> None:
        """Claim the folder. Of two processes that try, one is refused."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._config.touch(exist_ok=False)
            write_atomic(self._config, config_file.dumps(config.flat()))
        except FileExistsError:
            raise self._taken() from None
        except OSError as error:
            raise InputError(f"Cannot make the run folder {self.path}: {error.strerror}.") from error

    def read_config(self) -> Config:
        if not self._config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")
        return Config.parse(config_file.read(self._config))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomic(self._summary, json.dumps(summary, indent=2) + "\n")

    def _taken(self) -> InputError:
        return InputError(f"{self.path} already holds a run, which stays as it is. Choose another folder.")
