"""Tiny environments and models whose right answers are known."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import paddle
import psutil
from gymnasium import spaces
from paddle import nn

import parl_agents as pa
from parl_agents.actors import start_actors
from parl_agents.agents import PolicyAgent
from parl_agents.envs import Environment
from parl_agents.models.distributions import Categorical

ALGORITHMS = ["a2c", "a3c", "impala", "ppo", "reinforce"]
ROOT = Path(__file__).parent.parent


class Counter(gymnasium.Env):
    """Shows the step's number, in one array that it reuses, and pays `reward` until step `length`."""

    observation_space = spaces.Box(-1e6, 1e6, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminated=True, truncated=False, reward=1.0):
        self.length, self.ending, self.reward = length, (terminated, truncated), reward
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        self.end = self.length or self.np_random.integers(2, 9)
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, self.reward, *(self.ending if self.obs[0] == self.end else (False, False)), {}


class Strict(gymnasium.Env):
    """Has any spaces, and fails on an action that is not exactly an element of its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.steps == 5, {}


class Target(gymnasium.Env):
    """One step, which pays more the nearer the action is to a corner of lopsided bounds."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.float32([0, -2]), np.float32([1, 10]))
    best = np.float32([0, 10])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), -float(np.abs((action - self.best) / [1, 12]).sum()), True, False, {}


class Faulty(Counter):
    """Goes wrong at its 40th step."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        print("an environment may print", flush=True)
        if self.steps == 40:
            match self.fault:
                case "exception":
                    raise KeyError("the gearbox broke")
                case "observation":
                    obs = obs * np.nan
                case "reward":
                    reward = np.inf
                case "shape":
                    obs = np.zeros(2, np.float32)
                case "exit":
                    os._exit(9)
                case "hang with a helper":
                    subprocess.Popen(["sleep", "600"])
                    print("a helper runs", flush=True)
                    time.sleep(600)
                case "hang":
                    time.sleep(600)
        return obs, reward, *rest


class Interrupting(gymnasium.Wrapper):
    """Presses Ctrl-C in the middle of a rollout, once `countdown` steps have been taken."""

    countdown = None

    def step(self, action):
        if Interrupting.countdown is not None:
            Interrupting.countdown -= 1
            if Interrupting.countdown < 0:
                Interrupting.countdown = None
                signal.raise_signal(signal.SIGINT)
        return super().step(action)


class Shop(gymnasium.Env):
    """Episodes of two steps that pay `price` at each. Episode n costs n, and every fourth is a success."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def __init__(self, price=1.0):
        self.price, self.number = price, 0

    def set_price(self, price):
        self.price = price
        return price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.day += 1
        self.number += self.day == 2
        info = {"cost": self.number, "price": self.price} | ({} if self.number % 4 else {"is_success": True})
        return np.full(1, self.day, np.float32), self.price, self.day == 2, False, info


class Cue(gymnasium.Env):
    """One step, which pays more if the action matches the first number. The second never changes."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False, factor=1.0, shift=0.0, pay=1.0, base_pay=0.0):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.factor, self.shift, self.pay, self.base_pay = factor, shift, pay, base_pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.showing(self.cue), {}

    def step(self, action):
        return self.showing(0), self.base_pay - self.pay * abs(np.sum(action) - self.cue), True, False, {}

    def showing(self, cue):
        return np.float32([cue, 0.3]) * self.factor + self.shift


class ValueIsObservation(pa.Model):
    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.logits = self.create_parameter([2], is_bias=True)

    def policy(self, obs):
        return self.logits.expand([len(obs), 2])

    def value(self, obs):
        return obs[:, 0]


class CountingMemory(pa.Model):
    """Its state, and its value, count the observations of the episode so far."""

    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.logits = nn.Linear(1, 2)

    def initial_state(self, batch):
        return {"count": paddle.zeros([batch])}

    def unroll(self, obs, first, state):
        count, counts = state["count"], []
        for opens in first:
            count = paddle.where(opens, paddle.zeros_like(count), count) + 1
            counts.append(count)
        counts = paddle.stack(counts)
        return Categorical(self.logits(counts.unsqueeze(-1))), counts, {"count": count}


def wire(algorithm, model, env, **settings):
    """An agent and its actors, wired by hand."""
    environment = Environment(env, **settings.pop("env_settings", {}))
    preprocessing = settings.pop("preprocessing", {})
    spaces = environment.observation_space, environment.action_space

    def make_agent():
        return PolicyAgent(algorithm(model(*spaces)), *spaces, **preprocessing)

    agent = make_agent()
    actors = start_actors(agent, make_agent, environment, **settings)
    actors.publish(agent.get_weights())
    return agent, actors


def same_weights(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


def start_cli(*arguments, **options):
    """The command line in a process of its own, which can import what the tests can."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "parl_agents", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(command, env=env, **pipes | options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(processes):
    return not psutil.wait_procs(processes, timeout=0.1)[1] or all(
        one.status() == psutil.STATUS_ZOMBIE for one in processes if one.is_running()
    )


def totals(episodes):
    """Return each episode's score and length."""
    return [(one.score, one.length) for one in episodes]
