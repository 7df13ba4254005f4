"""Times a trainer in its steady state. It runs in the peers' environment too."""

import json
import sys
import time

WARM_UP, SECONDS = 1.0, 10.0


class Clock:
    """To be told the steps so far, after each update."""

    def __init__(self, after_steps: int = 0) -> None:
        self._after_steps, self._first, self._start = after_steps, None, None

    def is_done(self, steps: int) -> bool:
        """Prints the steps per second once it is."""
        now = time.perf_counter()
        if steps <= self._after_steps:
            return False
        self._first = self._first or now
        if self._start is None:
            self._start = (now, steps) if now - self._first >= WARM_UP else None
        elif now - self._start[0] >= SECONDS:
            print(f"\n{(steps - self._start[1]) / (now - self._start[0])}", flush=True)
            return True
        return False


def given() -> dict:
    """The settings that speed.py passes."""
    return json.loads(sys.argv[1])
