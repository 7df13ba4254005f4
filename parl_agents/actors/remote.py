"""An actor outside the learner's process: a collector with an agent of its own."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
import numpy as np

from parl_agents._runtime import seed_everything
from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.actors.links import Called, Failure, Ready, Request
from parl_agents.data.rollout import Experience


class Actor:
    """A `Request` names one of its methods."""

    def __init__(self, spec: ActorSpec) -> None:
        import paddle

        paddle.set_device("cpu")
        spec.environment.warn.silent = True  # The learner gives the warnings.
        seed_everything(spec.env_seeds[0])
        self.agent = spec.make_agent()
        self.collector = getattr(spec, "collector", Collector)(self.agent, spec)

    def collect(self, weights: dict[str, np.ndarray] | None, version: int, progress: float) -> Experience:
        """`weights` is None if the actor has this version already."""
        if weights is not None:
            self.agent.set_weights(weights)
        self.agent.alg.set_progress(progress)
        return self.collector.collect(version)

    def call(self, call: bytes) -> Called:
        try:
            name, args, kwargs = pickle.loads(call)
            return Called(cloudpickle.dumps(self.collector.call(name, *args, **kwargs)))
        except (Exception, SystemExit) as error:
            return Called(Failure.of(error))

    def close(self) -> None:
        self.collector.close()


class Server:
    """The far end of a link. Its calls never raise: they give the exception that stopped them."""

    _actor: Any = None

    def start(self, pickled_spec: bytes) -> Ready | Failure:
        try:
            make_actor, spec = pickle.loads(pickled_spec)
            self._actor = make_actor(spec)
        except ImportError as error:
            return Failure(f"The actor cannot import what it needs: {error}.", is_bad_input=True)
        except (Exception, SystemExit) as error:
            return Failure.of(error)
        return Ready()

    def answer(self, request: Request) -> Any:
        try:
            for call in request.missed_calls:
                if isinstance(results := self._actor.call(call).pickled_results, Failure):
                    return results
            return getattr(self._actor, request.method)(**request.arguments)
        except (Exception, SystemExit) as error:
            return Failure.of(error)

    def close(self) -> None:
        if self._actor:
            self._actor.close()
