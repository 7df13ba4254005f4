"""Deep reinforcement learning on PaddlePaddle, in PARL's three layers.

Start with `train`, `evaluate` and `load`:

    import parl_agents as pa

    run = pa.train("ppo", "CartPole-v1")
    print(pa.evaluate(run.dir).mean_return)

The names load on first use, so that importing the package does not import Paddle.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from parl_agents import _parl_imports, _runtime
from parl_agents.backend import process as _process
from parl_agents.errors import InputError, TrainingError

if TYPE_CHECKING:
    from parl_agents.core.bases import Agent, Algorithm, Model
    from parl_agents.tools.compare import compare
    from parl_agents.tools.estimate import estimate
    from parl_agents.tools.plot import draw_attention
    from parl_agents.tools.record import record
    from parl_agents.training.api import make_env, resume, train
    from parl_agents.training.trained import evaluate, load

__version__ = "0.5.0"
__all__ = [
    "Agent",
    "Algorithm",
    "InputError",
    "Model",
    "TrainingError",
    "compare",
    "draw_attention",
    "estimate",
    "evaluate",
    "load",
    "make_env",
    "record",
    "resume",
    "train",
]

_HOMES = {
    "compare": "tools.compare",
    "draw_attention": "tools.plot",
    "estimate": "tools.estimate",
    "record": "tools.record",
    "Agent": "core.bases",
    "Algorithm": "core.bases",
    "Model": "core.bases",
}

_runtime.prepare_imports()
_process.choose_kernels()
_parl_imports.reload_if_bare()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        hint = '. Train as in pa.train("ppo", env). The classes are in parl_agents.algorithms.'
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint if name.isupper() else ''}")
    home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'training.api')}")
    if name in ("Agent", "Algorithm", "Model"):  # Paddle has loaded, perhaps for a loop of the user's own.
        _process.tune_process()
    return getattr(home, name)


def __dir__() -> list[str]:
    return __all__
