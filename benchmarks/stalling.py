"""An algorithm that can be caught within an update."""

import time
from pathlib import Path
from typing import Any

from parl_agents.algorithms import A2C


class Stalling(A2C):
    """Where it finds the file `BAIT` in its home, it removes that and holds its gradient back for a while."""

    BAIT = "bait"

    def loss(self, batch: Any) -> Any:
        if (bait := Path.home() / self.BAIT).exists():
            bait.unlink()
            time.sleep(5)
        return super().loss(batch)
