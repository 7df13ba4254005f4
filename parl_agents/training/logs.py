"""What a run writes as it goes: `episodes.csv`, `metrics.jsonl` and TensorBoard events."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboardX import SummaryWriter

from parl_agents.core.rollout import Episode
from parl_agents.training.run_folder import RunFolder
from parl_agents.training.tally import Tally


class Logs:
    def __init__(self, folder: RunFolder) -> None:
        self._episodes = folder.episodes.open("a", encoding="utf-8")
        self._metrics = folder.metrics.open("a", encoding="utf-8")
        self._events = SummaryWriter(str(folder.path.absolute()), flush_secs=10)
        if not self._episodes.tell():
            self._episodes.write("steps,seconds,return,length\n")

    def add_episodes(self, tally: Tally, episodes: Sequence[Episode]) -> None:
        self._episodes.writelines(
            f"{tally.steps},{tally.seconds:.3f},{score!r},{length}\n" for score, length in episodes
        )

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        line = {
            name: value if value is not None and math.isfinite(value) else None
            for name, value in metrics.items()
        }
        self._metrics.write(json.dumps(line) + "\n")
        for name, value in line.items():
            if value is not None and name != "steps":
                self._events.add_scalar(name, value, metrics["steps"])
        self.flush()

    def flush(self) -> None:
        self._episodes.flush()
        self._metrics.flush()

    def close(self) -> None:
        self._events.close()
        self._episodes.close()
        self._metrics.close()
