"""Users' vector environments, held against the same environments stepped one by one."""

import contextlib
import csv
import itertools
import threading

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents.envs import Environment
from parl_agents.training.planning import plan

MODES = list(AutoresetMode)
EAGER = {"compile": False}


class Walk(gymnasium.Env):
    """Episodes of random lengths that end in either way. A terminal observation holds NaN."""

    observation_space = spaces.Dict(at=spaces.Box(0, 99, (2,)), phase=spaces.Discrete(3))
    action_space = spaces.Discrete(3)
    level, is_closed = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.end, self.is_cut = 0, self.np_random.integers(1, 6), self.np_random.random() < 0.5
        return self.observe(), self.info()

    def step(self, action):
        assert action != self.t % 3, "forbidden"
        self.t += 1
        obs, is_over = self.observe(), self.t == self.end
        if is_over and not self.is_cut:
            obs["at"][:] = np.nan
        info = self.info() | ({"cost": {"fuel": 2.0 * self.t}, "is_success": self.is_cut} if is_over else {})
        return obs, float(self.t), is_over and not self.is_cut, is_over and self.is_cut, info

    def observe(self):
        return {"at": np.array([self.t, self.end], np.float32), "phase": self.t % 3}

    def info(self):
        return {"action_mask": self.mask()}

    def mask(self):
        return (np.arange(3) != self.t % 3).astype(np.int8)

    def set_level(self, level):
        self.level = level
        return level

    def close(self):
        self.is_closed = True


class AskedWalk(Walk):
    action_masks = Walk.mask

    def info(self):
        return {}


class PluralWalk(Walk):
    def info(self):
        return {"action_masks": self.mask()}


class Batch(VectorEnv):
    """A simulator in NumPy that reuses its array. Environment i is cut off after i + 2 steps."""

    single_observation_space, single_action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs=3, mode=AutoresetMode.SAME_STEP, final=True):
        self.num_envs, self.final, self.t = num_envs, final, np.zeros((num_envs, 1), np.float32)
        self.metadata = {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        self.t[:] = 0
        return self.t, {}

    def step(self, actions):
        self.t += 1
        cut = self.t[:, 0] == np.arange(self.num_envs) + 2
        info = {"distance": self.t[:, 0].copy()} | ({"final_obs": self.t.copy()} if self.final else {})
        self.t[cut] = 0
        return self.t, np.ones(self.num_envs), np.zeros(self.num_envs, bool), cut, info


def walks(mode=AutoresetMode.NEXT_STEP, kind=Walk, count=3):
    return SyncVectorEnv([kind] * count, autoreset_mode=mode)


def experience(environment, seeds, steps):
    """By environment, all that is learned or logged of each step that counts."""
    rows = [[] for _ in seeds]
    with contextlib.closing(environment.make_vector(seeds)) as envs:
        seen = envs.reset()
        for _ in range(steps):
            step = envs.step(seen.action_mask.argmax(1))
            for i in range(len(seeds)):
                if seen.present is not None and not seen.present[i]:
                    assert step.terminated[i] and not (step.reward[i] or step.over[i])
                    continue
                final = (step.final_obs, step.final_mask) if step.truncated[i] else ()
                arrays = nests.index((*seen[:2], *step[1:5]), i), nests.index(final, step.truncated[:i].sum())
                rows[i].append([*(leaf.tolist() for leaf in nests.leaves(arrays)), step.info.get(i)])
            seen = step.observed
    return rows


def episodes(run):
    with (run.dir / "episodes.csv").open() as file:
        return [(float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("mode", "kind"),
    [*itertools.product(MODES, [Walk, PluralWalk]), (MODES[0], AskedWalk), (MODES[2], AskedWalk)],
)
def test_each_mode_gives_what_single_environments_give(mode, kind, count, recwarn):
    seeds = [5, 6, 7][:count]
    single = experience(Environment(kind, log_info=["cost/fuel"]), seeds, 60)
    batched = experience(Environment(walks(mode, kind, count), log_info=["cost/fuel"]), seeds, 60)
    for ours, expected in zip(batched, single, strict=True):
        assert len(ours) >= 30 and ours == expected[: len(ours)]
    assert {"cost/fuel": 4.0, "is_success": 1.0} in [row[-1] for rows in single for row in rows] or count == 1
    assert not recwarn


@pytest.mark.parametrize(
    ("algorithm", "mode"),
    [("ppo", MODES[0]), ("dqn", MODES[0]), ("a2c", MODES[2]), *(("reinforce", mode) for mode in MODES[:2])],
)
def test_a_run_counts_whole_episodes_and_no_reset_step(train, algorithm, mode):
    env = walks(mode)
    run = train(algorithm, env, steps=90, rollout_steps=6, **EAGER)
    played = episodes(run)
    assert len(played) > 15 and all(score == length * (length + 1) / 2 for score, length in played)
    assert 0 <= run.summary["steps"] - sum(length for _, length in played) <= 3 * 4
    result = pa.evaluate(run.dir, 7, env=env)
    assert [n * (n + 1) / 2 for n in result.lengths] == result.returns and len(result.returns) == 7
    assert not env.closed and not env.envs[0].is_closed


def test_reinforce_cuts_episodes_at_its_step_limit(train):
    assert {length for _, length in episodes(train("reinforce", Batch, steps=30, rollout_steps=3))} == {2, 3}


def test_a_simulator_s_dense_final_observations_and_metrics_are_read():
    envs = Environment(Batch, log_info=["distance"]).make_vector([0, 1, 2])
    envs.reset()
    step = [envs.step(np.zeros(3, int)) for _ in range(4)][-1]
    assert step.final_obs.tolist() == [[2], [4]] and step.observed.obs.tolist() == [[0], [1], [0]]
    assert step.info == {0: {"distance": 2}, 2: {"distance": 4}}


@pytest.mark.parametrize("mode", MODES)
def test_the_first_of_a_vector_is_an_ordinary_environment(mode):
    ours, plain = Environment(walks(mode)).make(), Walk()
    for seed in range(6):
        results, is_over = [env.reset(seed=seed) for env in (ours, plain)], False
        while not is_over:
            action = results[0][-1]["action_mask"].argmax()
            results = [env.step(action) for env in (ours, plain)]
            np.testing.assert_equal(*results)
            is_over = any(results[0][2:4])


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (Walk(), {}, (1, 0, 1024)),
        (Batch(256), {}, (256, 0, 8)),
        (lambda: Batch(4), {}, (4, 0, 256)),
        (lambda: Batch(4), {"actors": 2}, (8, 2, 128)),
        (lambda: Batch(4), {"num_envs": "16"}, (16, 4, 64)),
        (Batch, {"actors": 2}, (3, 2, 342)),
        (Batch, {"env_kwargs": {"num_envs": 32}, "rollout_steps": 5}, (32, 0, 5)),
        (lambda num_envs: Batch(num_envs), {"num_envs": 64, "actors": 2}, (64, 2, 16)),
    ],
)
def test_the_number_of_environments_comes_from_the_environment(monkeypatch, env, settings, expected):
    recipe = {"num_envs": 16, "rollout_steps": 64, "stagger_episodes": True}
    monkeypatch.setattr("parl_agents.config.recipes.Recipe.settings_for", lambda *_: recipe)
    s = plan("ppo", env, None, settings)[0].actors
    assert (s.num_envs, s.actors, s.rollout_steps) == expected


def locked():
    env = Walk()
    env.lock = threading.Lock()
    return env


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Batch(), {"actors": 2}, "vector environment of 3, and cannot be split over actors=2"),
        (Batch(), {"num_envs": 8}, "vector environment of 3, not num_envs=8"),
        (lambda: Batch(4), {"num_envs": 4, "actors": 2}, "cannot be split.*set num_envs=8"),
        (lambda num_envs: Batch(4), {}, "Given num_envs=.*has 4 parallel"),
        (Batch, {"env_kwargs": {"num_envs": 4}, "num_envs": 8}, "Give only one"),
        (Walk(), {"env_kwargs": {"size": 2}}, "made already"),
        (locked(), {"eval_every": 10}, "eval_every, needs an environment of its own"),
        (locked(), {"actors": 1}, "actors=1 needs an environment of its own"),
        (lambda env=Batch(): env, {}, "closed.*same environment"),  # noqa: B008
        (Batch, {"stagger_episodes": True}, "stagger_episodes"),
        (Batch, {"frame_skip": 2}, "frame settings"),
        (Batch, {"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "gymnasium.wrappers.vector"),
        (lambda: Batch(mode="sometimes"), {}, "autoreset_mode 'sometimes'"),
        (lambda: Batch(final=False), {}, "must give info..final_obs"),
        (lambda: Batch(mode=AutoresetMode.NEXT_STEP), {}, "gives final_obs.*SAME_STEP"),
        (lambda: Batch(mode=None), {}, "no metadata.*Set autoreset_mode"),
        (Batch, {"autoreset_mode": "next_step"}, "declares same_step"),
        (lambda: Batch(mode="NextStep", final=False), {}, "reward for the step after"),
        (lambda: Batch(1, "NextStep", final=False), {}, "reward for the step after"),
        (lambda: Batch(mode="disabled", final=False), {}, "reset_mask"),
        (lambda: gymnasium.wrappers.vector.NormalizeReward(walks()), {}, "scale_rewards"),
        (lambda env=Walk(): env, {"num_envs": 1, "eval_every": 10}, "eval_every.*same environment"),  # noqa: B008
        ("Pendulum-v1", {"vectorize": True}, "vector_entry_point"),
    ],
)
def test_what_cannot_be_served_is_named(train, env, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train("a2c", env, **settings)


@pytest.mark.parametrize("mode", ["same_step", "SameStep", AutoresetMode.SAME_STEP])
def test_a_setting_gives_the_autoreset_mode(mode):
    envs = Environment(Batch(1, mode=None), autoreset_mode=mode).make_vector([0])
    envs.reset()
    assert [envs.step(np.zeros(1, int)).over[0] for _ in range(4)] == [False, True] * 2


class Pool(Batch, gymnasium.Env):
    """Like EnvPool's: an Env as well, with a spec of its own kind, and deaf to the seed of `reset`."""

    spec = object()

    def __init__(self):
        super().__init__(4)
        self.random = np.random.default_rng(0)

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, self.random.random(4), *rest


def test_evaluation_episodes_differ_although_reset_ignores_its_seed(train):
    assert len(set(pa.evaluate(train("a2c", Pool, steps=8, rollout_steps=2, **EAGER).dir, 12).returns)) == 12


def test_ale_s_vector_environments_keep_their_own_modes(monkeypatch):
    monkeypatch.setattr(VectorEnv, "metadata", {})
    theirs = AtariVectorEnv("pong", 1)
    Environment("ALE/Pong-v5", fire_on_reset=False).make_vector([0]).close()
    assert theirs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP

    def inheriting():
        del (env := Batch()).metadata
        return env

    with pytest.raises(pa.InputError, match="no metadata"):
        Environment(inheriting)
    AtariVectorEnv("pong", 1, autoreset_mode="SameStep")
    assert Environment(theirs).make_vector([0]).reset().present is not None  # As only in NEXT_STEP.


@pytest.mark.parametrize("algorithm", ["reinforce", "es"])
def test_whole_episodes_are_played_to_a_declared_limit(algorithm):
    def make():
        return gymnasium.wrappers.TimeLimit(Walk(), 1200)

    for env, settings in ((make, {}), ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 1200}})):
        assert plan(algorithm, env, None, settings)[0].actors.rollout_steps == 1200
    assert plan(algorithm, make, None, {"rollout_steps": 50})[0].actors.rollout_steps == 50
    assert Environment(make, frame_skip=7).time_limit == 172
    assert Environment("CartPole-v1", vectorize=True, env_kwargs={"max_episode_steps": 9}).time_limit == 9


def test_an_id_is_vectorised_if_it_is_the_user_s_or_on_request(monkeypatch):
    for name, entry in [("Both-v0", Walk), ("Only-v0", None)]:
        spec = gymnasium.envs.registration.EnvSpec(name, entry, vector_entry_point=Batch)
        monkeypatch.setitem(gymnasium.registry, name, spec)

    def is_vector(env, **settings):
        config, environment = plan("ppo", env, None, settings)
        assert config.find_env().is_vector == environment.is_vector
        return environment.is_vector

    assert is_vector("Both-v0") and is_vector("Only-v0") and is_vector("CartPole-v1", vectorize=True)
    assert not (is_vector("CartPole-v1") or is_vector("Both-v0", vectorize=False))
    with pytest.warns(UserWarning, match="vector_entry_point of Both-v0 is not used"):
        assert not is_vector("Both-v0", frame_skip=2)
    assert Environment("CartPole-v1", vectorize=True).kinds == Environment("CartPole-v1").kinds


class Homing(gymnasium.Env):
    """Arrives at its goal in a random number of steps."""

    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 9, (1,)), desired_goal=spaces.Box(0, 9, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = 0, self.np_random.integers(1, 5)
        return {"achieved_goal": [0], "desired_goal": [self.goal]}, {}

    def step(self, action):
        self.at += 1
        obs = {"achieved_goal": [self.at], "desired_goal": [self.goal]}
        return obs, 0.0, self.at == self.goal, False, {"at": self.at}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [2, 3])
def test_goals_come_with_terminal_observations_and_each_step_s_info(mode, count):
    envs, arrivals = Environment(walks(mode, Homing)).make_vector(range(count)), 0
    seen = envs.reset()
    for _ in range(12):
        step = envs.step(np.zeros(count, int))
        for i in np.flatnonzero(np.ones(count) if seen.present is None else seen.present):
            assert step.infos[i]["at"] == seen.obs["achieved_goal"][i] + 1
            if step.terminated[i]:
                last = nests.index(step.terminal_obs, step.terminated[:i].sum())
                assert last["achieved_goal"] == last["desired_goal"] == step.infos[i]["at"]
                arrivals += 1
        seen = step.observed
    assert arrivals > count


@pytest.mark.filterwarnings("ignore:log_info names")
@pytest.mark.slow
def test_workers_share_a_vector_id_and_warn_once_and_the_run_resumes(train, capfd):
    settings = {"vectorize": True, "num_envs": 5, "actors": 2, "rollout_steps": 40, "epochs": 1} | EAGER
    logging = {"log_info": ["cost"], "eval_every": 200, "eval_episodes": 1}
    with pytest.warns(UserWarning) as caught:
        run = train("ppo", "CartPole-v1", steps=300, **settings, **logging)
    said = "\n".join(str(one.message) for one in caught) + capfd.readouterr().err
    assert said.count("log_info names 'cost'") == 1
    run = pa.resume(run.dir, 800, actors=0, quiet=True)
    assert len(played := episodes(run)) > 10 and all(score == length for score, length in played)
    assert isinstance(pa.make_env(run.dir).vector, CartPoleVectorEnv)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_call_reaches_the_environments_or_else_the_batch(kind):
    with contextlib.closing(kind([Walk] * 2)) as env:
        env.speed = lambda: 7
        environment = Environment(env)
        with contextlib.closing(environment.make_vector([0, 1])) as envs:
            with pytest.raises(pa.InputError, match="set_lvl"):
                envs.call("set_lvl")
            assert envs.call("set_level", level=4) == envs.call("level") == [4, 4]
            assert envs.call("speed") == [7]
