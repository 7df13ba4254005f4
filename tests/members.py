"""Data-parallel runs for `test_data_parallel`, which starts this as a program.

What each gave goes to results.json. The workers are forks of one process, so Paddle is imported once.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import threading
import traceback

import numpy as np
import psutil
from teams import Shifts

import parl_agents as pa
from parl_agents.actors import hosts
from parl_agents.algorithms import PPO
from parl_agents.workers.links import Host, Link, Lost, Placed, Server

FORKS = multiprocessing.get_context("forkserver")
SENT = []
"""For each request to collect, whether the learner's weights went with it."""


def serve(pipe):
    server = Server()
    pipe.send(server.start(pipe.recv()))
    while True:
        pipe.send(server.answer(pipe.recv()))


class Fork(Link):
    def __init__(self, spec, deliver):
        self.pipe, theirs = FORKS.Pipe()
        self.process = FORKS.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        deliver(self, Placed())
        self.pipe.send(spec)
        threading.Thread(target=self.listen, args=(deliver,), daemon=True).start()

    def listen(self, deliver):
        with contextlib.suppress(EOFError, OSError):
            while True:
                deliver(self, self.pipe.recv())
        deliver(self, Lost("it ended"))

    def request(self, request):
        SENT.extend([bool(request.arguments.get("learner"))] * (request.method == "collect"))
        with contextlib.suppress(OSError):
            self.pipe.send(request)

    def stop(self):
        self.process.kill()

    def join(self, deadline):
        self.process.join()


class Forks(Host):
    def start(self, spec, deliver):
        return Fork(spec, deliver)


def flat(update):
    """The networks' weights, and the normalisers' statistics."""
    weights = sorted(update.agent.get_weights().items())
    parts = ([one for key, one in weights if ("preprocessing/" in key) == flag] for flag in (False, True))
    return [np.concatenate(part, axis=None) for part in parts]


def against_one_learner(algorithm, env, **settings):
    """Two updates. With a large ε, Adam's step is in proportion to the gradient."""
    settings = {"actors": 2, "num_envs": 3, "rollout_steps": 16, "steps": 96, "quiet": True} | settings
    settings |= {"optimizer_epsilon": 1.0, "learning_rate": 0.1, "max_grad_norm": None, "hidden_sizes": [8]}
    settings |= {"normalize_advantages": True, "normalize_observations": True, "scale_rewards": True}
    seen = {}
    for parallel in (False, True):
        updates = seen[parallel] = []
        note = lambda update, updates=updates: updates.append((flat(update), dict(update.metrics)))  # noqa: E731
        pa.train(algorithm, env, data_parallel=parallel, callback=note, **settings)
    ((first, _), _), ((alone, statistics), metrics) = seen[False]
    (together, shared), averaged = seen[True][1]
    return {
        "moved": np.abs(alone - first).max(),
        "differs": np.abs(alone - together).max(),
        "statistics": [statistics.tolist(), shared.tolist()],
        "losses": [[one[key] for key in sorted(one) if "total_loss" in key] for one in (metrics, averaged)],
    }


def with_a_callback():
    """Minibatches over unequal shares, an early stop, and a rate of 0 for the third update alone."""
    weights, ports = [], []

    def callback(update):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ports.append(sum(len(one.net_connections("inet")) for one in processes))
        weights.append(update.agent.alg.get_weights())
        if len(weights) == 2:
            update.agent.alg.learning_rate = 0.0
        if len(weights) == 3:
            del update.agent.alg.learning_rate

    SENT.clear()
    settings = {"num_envs": 5, "rollout_steps": 8, "minibatch_size": 7, "epochs": 3, "target_kl": 1e-3}
    common = {"data_parallel": True, "quiet": True, "compile": False}
    run = pa.train("ppo", "CartPole-v1", steps=200, actors=2, callback=callback, **settings, **common)
    moved = [any((old[key] != new[key]).any() for key in old) for old, new in zip(weights, weights[1:])]  # noqa: B905, RUF007
    sent = SENT[::2]
    resumed = [pa.resume(run.dir, steps, actors=count, quiet=True) for steps, count in [(240, 3), (280, 0)]]
    updates = [one.summary["updates"] for one in resumed]
    return {"moved": moved, "sent": sent, "ports": ports, "updates": updates}


class Doomed(PPO):
    """One worker is killed within its second update. It may be compiled, which a newcomer does later."""

    compilable = True

    def batches(self, rollout):
        with contextlib.suppress(FileNotFoundError):
            os.remove("doom")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().batches(rollout)


def with_a_loss():
    steps = [0]

    def callback(update):
        steps.append(update.steps)
        if len(steps) == 2:
            open("doom", "w").close()
        return len(steps) > 3 and steps[-1] - steps[-2] == 16

    settings = {"actors": 2, "num_envs": 2, "rollout_steps": 8, "epochs": 1, "steps": 10**7}
    run = pa.train(
        "members:Doomed", "CartPole-v1", data_parallel=True, callback=callback, quiet=True, **settings
    )
    last = json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])
    return {"status": run.summary["status"]} | last


class Drifting(PPO):
    """The worker that finds the file `drift` ends its update with other weights than the rest."""

    def update(self, rollout):
        metrics = super().update(rollout)
        with contextlib.suppress(FileNotFoundError):
            os.remove("drift")
            self.set_weights({name: 1.001 * one for name, one in self.get_weights().items()})
        return metrics


def with_drift():
    """SOAP's workers agree exactly, until one drifts in the third update."""

    def callback(update):
        if update.steps == 32:
            open("drift", "w").close()

    SENT.clear()
    settings = {"actors": 2, "num_envs": 2, "rollout_steps": 8, "epochs": 4, "steps": 80, "compile": False}
    settings |= {"optimizer": "soap", "data_parallel": True, "callback": callback, "quiet": True}
    pa.train("members:Drifting", "CartPole-v1", **settings)
    return {"sent": [sum(SENT[i : i + 2]) for i in range(0, len(SENT), 2)]}


CASES = {
    "ppo": lambda: against_one_learner(
        "ppo", "Pendulum-v1", epochs=2, minibatch_size=None, correlated_noise=0
    ),
    "impala": lambda: against_one_learner(
        "impala", "CartPole-v1", minibatch_size=None, overlap=False, compile=False
    ),
    "a2c": lambda: against_one_learner("a2c", Shifts, policies="separate", memory="gru", compile=False),
    "callback": with_a_callback,
    "drift": with_drift,
    "loss": with_a_loss,
}

if __name__ == "__main__":
    FORKS.set_forkserver_preload(["members"])
    hosts.ProcessHost = Forks
    results = {}
    for name, case in CASES.items():
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
    with open("results.json", "w") as file:
        json.dump(results, file, default=float)
