"""The sides of a comparison, ours and the peers'. `common.run_side` calls each in a process of its own.

The peers have their own virtual environment, and no side may load another's libraries. So each function
imports what it needs. It takes keywords from JSON, and returns a dict.
"""

import atexit
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Settings = dict[str, Any]
Result = dict[str, Any]
TURN_SECONDS = 0.4
WARM_UP_SECONDS = 1.0
ENDLESS = 10**9


class Turns(NamedTuple):
    """Lets two processes run in turn, so that both meet the same swings of the machine's speed.

    Each has a named pipe, from which it takes one byte for each turn.
    """

    own: int
    other: int

    def wait(self) -> None:
        """Wait for this process's turn."""
        os.read(self.own, 1)

    def give(self, turns: int = 1) -> None:
        """Let the other process have so many turns."""
        os.write(self.other, bytes(turns))


class Clock:
    """Times a trainer in its steady state, from the end of one update to the end of a later one.

    It lets `after_steps` and a warm-up pass, and then times for `seconds`. With `turns`, it pauses the
    trainer after each `TURN_SECONDS`, and does not count the pauses.
    """

    def __init__(self, seconds: float, after_steps: int = 0, turns: Turns | None = None) -> None:
        self._seconds, self._after_steps, self._turns = seconds, after_steps, turns
        self._started, self._first_update = time.perf_counter(), 0.0
        self._begin: tuple[int, float] | None = None
        self._timed = self._turn_began = 0.0
        self.result: Result = {}

    def is_done(self, steps: int) -> bool:
        """Note that an update has ended after so many steps, and say whether `result` is ready."""
        now = time.perf_counter()
        if self.result or steps <= self._after_steps:
            return bool(self.result)
        self._first_update = self._first_update or now
        if self._begin is None:
            if now - self._first_update >= WARM_UP_SECONDS:
                self._begin = steps, _cpu_seconds()
                self._next_turn()
        elif now - self._turn_began >= TURN_SECONDS:
            self._timed += now - self._turn_began
            if self._timed < self._seconds:
                self._next_turn()
                return False
            steps -= self._begin[0]
            self.result = {
                "steps_per_second": steps / self._timed,
                "cpu_microseconds": 1e6 * (_cpu_seconds() - self._begin[1]) / steps,
                "start_seconds": self._first_update - self._started,
            }
        return bool(self.result)

    def _next_turn(self) -> None:
        if self._turns:
            self._turns.give()
            self._turns.wait()
        self._turn_began = time.perf_counter()


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of its living descendants."""
    import psutil

    children = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + sum(times.user + times.system for times in children)


def _time_calls(call: Callable[[], object], steps_per_call: int, seconds: float) -> Result:
    clock = Clock(seconds)
    for steps in itertools.count(steps_per_call, steps_per_call):
        call()
        if clock.is_done(steps):
            break
    return clock.result


def ours(settings: Settings, seconds: float, pipes: list[str] | None = None) -> Result:
    """Time `pa.train`, in `Turns` if it is given `pipes`. The result's `package` says which copy ran."""
    turns = pipes and Turns(*(os.open(pipe, os.O_RDWR) for pipe in pipes))
    if turns:
        turns.wait()
        atexit.register(turns.give, 10_000)
    clock = Clock(seconds, settings.get("learning_starts", 0), turns)
    import parl_agents as pa

    with tempfile.TemporaryDirectory() as out:
        pa.train(
            **{"steps": ENDLESS} | settings,
            out=out,
            quiet=True,
            callback=lambda update: clock.is_done(update.steps),
        )
    if not clock.result:
        raise SystemExit("The run ended before it had been timed. Allow it more steps.")
    return clock.result | {"package": pa.__file__}


def ours_without(speedup: str, settings: Settings, seconds: float) -> Result:
    """Time `pa.train` with one of its speed-ups switched off."""
    import speed

    with speed.switched_off(speedup):
        return ours(settings, seconds)


def our_weights(runs: dict[str, Settings], folder: str) -> Result:
    """Train each of the runs, and save its weights as NAME.npz in the folder."""
    import numpy as np

    import parl_agents as pa

    for name, settings in runs.items():
        with tempfile.TemporaryDirectory() as out:
            weights = pa.train(**settings, out=out, quiet=True).agent.get_weights()
        np.savez(Path(folder, name), **weights)
    return {"package": pa.__file__}


def random_games(game: str, count: int) -> Result:
    """Return the mean score of random actions in an Atari game."""
    import gymnasium
    from tasks import random_play

    return {"score": random_play(gymnasium.make(f"ale_py:{game}", obs_type="ram"), count)}


def emulator(settings: Settings, seconds: float) -> Result:
    """Time ALE's vector environment on Pong, with random actions and no learner."""
    import numpy as np
    from ale_py.vector_env import AtariVectorEnv

    count, size = settings["num_envs"], settings["frame_size"]
    env = AtariVectorEnv("pong", count, num_threads=2, img_height=size, img_width=size)
    env.reset(seed=0)
    return _time_calls(lambda: env.step(np.random.randint(6, size=count)), count, seconds)


# The batch of the two IMPALA learners. On both sides the last frames only bootstrap, and do not count.
BATCH_FRAMES, BATCH_ENVS = 16, 16
BATCH_STEPS = (BATCH_FRAMES - 1) * BATCH_ENVS


def our_learner(settings: Settings, seconds: float) -> Result:
    """Time IMPALA's updates alone, on one batch of random frames."""
    from tasks import RandomFrames

    from parl_agents.actors import start_actors
    from parl_agents.agents import PolicyAgent
    from parl_agents.algorithms import IMPALA
    from parl_agents.envs import Environment
    from parl_agents.models import DefaultModel

    env = Environment(RandomFrames)
    spaces = env.observation_space, env.action_space
    model = DefaultModel(*spaces, encoder="small", precision=settings["precision"])
    agent = PolicyAgent(IMPALA(model), *spaces, frame_normalization="scale")
    with start_actors(
        agent, lambda: agent, env, num_envs=BATCH_ENVS, rollout_steps=BATCH_FRAMES - 1
    ) as actors:
        experience = actors.next()
    return _time_calls(lambda: agent.update(experience), BATCH_STEPS, seconds)


def parl_learner(settings: Settings, seconds: float) -> Result:
    """Time PARL's IMPALA on stock layers. Nothing of ours is imported, so Paddle runs as for PARL's users."""
    os.environ["PARL_BACKEND"] = "paddle"
    import numpy as np
    import paddle
    import parl
    from paddle import nn

    actions, count = 6, BATCH_FRAMES * BATCH_ENVS

    class Model(parl.Model):
        def __init__(self) -> None:
            super().__init__()
            convolutions = nn.Conv2D(4, 16, 4, 2), nn.ReLU(), nn.Conv2D(16, 32, 4, 2), nn.ReLU()
            norm = nn.LayerNorm(256, weight_attr=False, bias_attr=False)
            self.trunk = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), norm, nn.ReLU())
            self.actor, self.critic = nn.Linear(256, actions), nn.Linear(256, 1)

        def policy(self, obs: paddle.Tensor) -> paddle.Tensor:
            return self.actor(self.trunk(obs / 255))

        def value(self, obs: paddle.Tensor) -> paddle.Tensor:
            return self.critic(self.trunk(obs / 255)).squeeze(1)

    algorithm = parl.algorithms.IMPALA(Model(), BATCH_FRAMES, 0.99, 0.5, 1.0, 1.0)
    batch = (
        (np.random.randint(256, size=(count, 4, 42, 42), dtype=np.uint8), "float32"),
        (np.zeros(count), "int64"),
        (np.zeros((count, actions)), "float32"),
        (np.ones(count), "float32"),
        (np.zeros(count), "bool"),
    )

    def update() -> None:
        algorithm.learn(*(paddle.to_tensor(array.astype(dtype)) for array, dtype in batch), 1e-3, -0.01)

    return _time_calls(update, BATCH_STEPS, seconds)


def sb3(settings: Settings, seconds: float) -> Result:
    """Time Stable-Baselines3, or sb3-contrib if the policy is recurrent."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import A2C, PPO, SAC
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Encoder(BaseFeaturesExtractor):
        """The two layers that stand before our LSTM."""

        def __init__(self, space: Any) -> None:
            super().__init__(space, 64)
            self.layers = nn.Sequential(
                nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
            )

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.layers(obs)

    torch.set_num_threads(settings["threads"])
    if "memory" not in settings:
        return _time_sb3_loop({"a2c": A2C, "ppo": PPO, "sac": SAC}[settings["algorithm"]], settings, seconds)
    network = {"features_extractor_class": Encoder, "share_features_extractor": False}
    network |= {"lstm_hidden_size": 64, "net_arch": [64]}
    return _time_sb3_loop(RecurrentPPO, settings, seconds, policy="MlpLstmPolicy", policy_kwargs=network)


def sbx(settings: Settings, seconds: float) -> Result:
    """Time SBX, which is Stable-Baselines3's loop around JAX."""
    from sbx import PPO, SAC

    return _time_sb3_loop({"ppo": PPO, "sac": SAC}[settings["algorithm"]], settings, seconds)


def _time_sb3_loop(algorithm: type, settings: Settings, seconds: float, **options: Any) -> Result:
    from stable_baselines3.common.callbacks import BaseCallback

    clock = Clock(seconds, settings.get("learning_starts", 0))

    class Watch(BaseCallback):
        def _on_rollout_start(self) -> None:  # That is when an update has ended.
            clock.is_done(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return not clock.result

    env = _sb3_env(settings)
    algorithm(env=env, **_sb3_options(settings) | options).learn(ENDLESS, callback=Watch())
    env.close()
    return clock.result


def _sb3_env(s: Settings) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
    from tasks import hidden_cartpole

    vector = SubprocVecEnv if s["processes"] else DummyVecEnv
    options = {"n_envs": s["num_envs"], "seed": 0, "vec_env_cls": vector}
    if "encoder" in s:  # With its module in the id, a worker process registers the game too.
        return VecFrameStack(make_atari_env(f"ale_py:{s['env']}", **options), 4)
    env = make_vec_env(hidden_cartpole if "memory" in s else s["env"], **options)
    return VecNormalize(env) if s["normalize_observations"] else env


def _sb3_options(s: Settings) -> Settings:
    """Translate our settings to Stable-Baselines3's."""
    options = {"policy": "CnnPolicy" if "encoder" in s else "MlpPolicy", "device": "cpu"}
    options |= {"learning_rate": s["learning_rate"], "gamma": s["gamma"]}
    if s["algorithm"] == "sac":
        return options | {
            "train_freq": s["rollout_steps"],
            "gradient_steps": round(s["updates_per_step"] * s["num_envs"] * s["rollout_steps"]),
            "tau": s["tau"],
            "batch_size": s["minibatch_size"],
            "learning_starts": s["learning_starts"],
        }
    options |= {"n_steps": s["rollout_steps"], "ent_coef": s["entropy_coeff"], "gae_lambda": s["gae_lambda"]}
    if s["algorithm"] == "ppo":
        options |= {"n_epochs": s["epochs"], "batch_size": s["minibatch_size"], "clip_range": s["clip_range"]}
    return options


def sb3_defaults(task: str, seed: int, seconds: float) -> Result:
    """Train Stable-Baselines3's PPO with its defaults on a task of the suite, for so many CPU seconds."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from tasks import SUITE, Anonymous

    torch.set_num_threads(1)
    end = time.process_time() + seconds
    model = PPO("MlpPolicy", Anonymous(task), seed=seed, device="cpu")
    model.learn(ENDLESS, callback=lambda *_: time.process_time() < end)
    score, _ = evaluate_policy(model, Monitor(Anonymous(task)), SUITE[task].episodes)
    return {"steps": model.num_timesteps, "score": float(score)}


def sample_factory(settings: Settings, seconds: float) -> Result:
    """Time Sample Factory's APPO with GAE. With V-trace, version 2.1.1 crashes in its summaries."""
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.algo.utils.context import global_model_factory
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    clock = Clock(seconds)

    class Watch(AlgoObserver):
        def on_training_step(self, runner: Any, _: int) -> None:
            if clock.is_done(sum(runner.env_steps.values())):
                runner.cfg.train_for_env_steps = 0

    register_env("pong", _sample_factory_pong)
    global_model_factory().register_encoder_factory(_sample_factory_encoder)
    flags = {
        "env": "pong",
        "train_dir": Path.cwd(),
        "device": "cpu",
        "num_workers": settings["workers"],
        "num_envs_per_worker": settings["num_envs"] // settings["workers"],
        "worker_num_splits": 1,
        "rollout": settings["rollout_steps"],
        "batch_size": settings["rollout_steps"] * settings["num_envs"],
        "num_epochs": 1,
        "use_rnn": False,
        "normalize_input": False,
        "normalize_returns": False,
        "obs_scale": 255.0,
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
    }
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
    runner.register_observer(Watch())
    runner.init()
    runner.run()
    return clock.result


# Sample Factory pickles these two functions for its workers, so they stand at the top level.
def _sample_factory_pong(*_: object, **__: object) -> Any:
    import gymnasium

    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ale_py:PongNoFrameskip-v4"), screen_size=42)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def _sample_factory_encoder(cfg: Any, _: object) -> Any:
    from sample_factory.model.encoder import Encoder
    from torch import Tensor, nn

    class Small(Encoder):
        def __init__(self) -> None:
            super().__init__(cfg)
            convolutions = nn.Conv2d(4, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            norm = nn.LayerNorm(256, elementwise_affine=False)
            self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), norm, nn.ReLU())

        def forward(self, obs: dict[str, Tensor]) -> Tensor:
            return self.layers(obs["obs"])

        def get_out_size(self) -> int:
            return 256

    return Small()


def d3rlpy_iql(path: str, env_id: str, updates: int, seed: int) -> Result:
    """Train d3rlpy's IQL on an .npz file with D4RL's keys, and score it."""
    import d3rlpy
    import gymnasium
    import numpy as np

    d3rlpy.seed(seed)
    data = dict(np.load(path))
    jumps = np.append((data["next_observations"][:-1] != data["observations"][1:]).any(1), True)
    timeouts = jumps & (data["terminals"] == 0)
    dataset = d3rlpy.dataset.MDPDataset(
        data["observations"], data["actions"], data["rewards"], data["terminals"], timeouts
    )
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    config = d3rlpy.algos.IQLConfig(
        batch_size=256, expectile=0.7, weight_temp=3.0, max_weight=100.0, observation_scaler=scaler
    )
    iql, logs = config.create(device="cpu:0"), d3rlpy.logging.NoopAdapterFactory()
    iql.fit(dataset, 1, 1, logger_adapter=logs, show_progress=False)
    started, cpu_before = time.perf_counter(), time.process_time()
    iql.fit(dataset, updates, updates, logger_adapter=logs, show_progress=False)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_before
    score = d3rlpy.metrics.evaluate_qlearning_with_environment(iql, gymnasium.make(env_id), n_trials=10)
    return {"score": float(score), "updates_per_second": updates / seconds, "cpu_seconds": cpu_seconds}


if __name__ == "__main__":
    side, keywords, result_path = sys.argv[1:]
    Path(result_path).write_text(json.dumps(globals()[side](**json.loads(keywords))))
