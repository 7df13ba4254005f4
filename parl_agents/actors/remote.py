"""An actor outside the learner's process: a collector with an agent of its own."""

from __future__ import annotations

import pickle
import traceback

from parl_agents._runtime import seed_everything
from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.actors.links import Failure, Ready, Request
from parl_agents.data.rollout import Experience
from parl_agents.errors import InputError


class RemoteActor:
    """Its calls never raise: they give the exception that stopped them, with its traceback."""

    _collector: Collector | None = None

    def start(self, pickled_spec: bytes) -> Ready | Failure:
        try:
            import paddle

            paddle.set_device("cpu")
            spec: ActorSpec = pickle.loads(pickled_spec)
            spec.environment.warn.silent = True  # The learner gives the warnings.
            seed_everything(spec.env_seeds[0])
            self._collector = Collector(spec.make_agent(), spec)
        except ImportError as error:
            return Failure(f"The actor cannot import what it needs: {error}.", is_bad_input=True)
        except (Exception, SystemExit) as error:
            return _failure(error)
        return Ready()

    def answer(self, request: Request) -> Experience | Failure:
        assert self._collector is not None
        try:
            if request.weights is not None:
                self._collector.agent.set_weights(request.weights)
            self._collector.agent.alg.set_progress(request.progress)
            return self._collector.collect(request.version)
        except (Exception, SystemExit) as error:
            return _failure(error)

    def close(self) -> None:
        if self._collector:
            self._collector.close()


def _failure(error: BaseException) -> Failure:
    is_bad_input = isinstance(error, InputError)
    return Failure(str(error) if is_bad_input else traceback.format_exc(), is_bad_input)
