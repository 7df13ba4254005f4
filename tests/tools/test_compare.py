"""Functions and random play as policies, and the comparison of several on the same episodes."""

import json
import math
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from toys import Counter, Strict

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.tools import aggregates

TINY = {"steps": 8, "num_envs": 4, "rollout_steps": 2, "compile": False}


class Market(gymnasium.Env):
    """Pays the day's luck, `bonus` and the action at each step. The action 1 makes the day longer."""

    observation_space, action_space = spaces.Box(-1e3, 1e3, (1,)), spaces.Discrete(2)
    resets: ClassVar[list] = []

    def __init__(self, bonus=0.0, source="seed"):
        self.bonus, self.source, self.own = bonus, source, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append(seed)
        self.random = {"seed": self.np_random, "own": self.own, "global": np.random}[self.source]
        self.luck, self.steps = 100 * self.random.normal(), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = self.luck * (self.steps == 1) + self.bonus + action * self.random.random()
        info = {"luck": self.luck, "steps": self.steps, "fuel": 1.0 + action}
        return np.float32([self.steps]), reward, self.steps >= 2 + 2 * action, False, info


class Doubled(gymnasium.ObservationWrapper):
    observation_space = spaces.Box(-1e3, 1e3, (2,))

    def observation(self, obs):
        return np.tile(obs, 2)


def idle(obs):
    return 0


def busy(obs):
    return 1


RULES = {"busy": busy, "idle": idle}


def test_a_function_plays_one_episode_after_another_and_is_reset_before_each():
    class Controller:
        def reset(self):
            seen.append([])

        def __call__(self, obs):
            seen[-1].append(obs.item())
            return 0

    seen = []
    result = pa.evaluate(Controller(), 4, env=Counter, env_kwargs={"length": 0})
    assert seen == [list(range(length)) for length in result.lengths] and len(set(result.lengths)) > 1
    with pytest.raises(pa.InputError, match="is a class"):
        pa.evaluate(Controller, env=Counter)


def test_a_function_and_random_play_keep_to_the_mask():
    short = {"env": "Taxi-v4", "env_kwargs": {"max_episode_steps": 20}}
    assert pa.evaluate(lambda obs, action_mask: action_mask.argmax(), 2, **short).returns == [-20, -20]
    assert min(pa.evaluate("random", 3, **short).returns) >= -20
    with pytest.raises(pa.InputError, match="its mask forbids"):
        pa.evaluate(lambda obs: 5, 2, **short)


@pytest.mark.parametrize("action", [[2.0, 0], [math.nan, 0], [0, 0, 0], None, "0"])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(pa.InputError, match="which is not in Box"):
        pa.evaluate(lambda obs: action, 1, env=Strict(spaces.Discrete(2), spaces.Box(-1, 1, (2,))))


def test_stable_baselines_way_to_evaluate_is_answered_with_ours():
    with pytest.raises(pa.InputError, match="as env="):
        pa.evaluate(idle, Market())
    with pytest.raises(pa.InputError, match="unless stochastic=True"):
        pa.evaluate(idle, env=Market, deterministic=True)


def test_random_play_follows_its_seed():
    first, again, other = (pa.evaluate("random", 9, env=Market, seed=seed).lengths for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("sizes", [(2, 2), (3, 9), (50, 50), (20_000, 4)])
def test_the_intervals_are_students_and_welchs(sizes):
    x, y = np.random.normal(3, 1, sizes[0]), np.random.normal(0, 4, sizes[1])
    assert aggregates.mean(x)[1:] == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval(), 1e-4)
    welch = stats.ttest_ind(x, y, equal_var=False).confidence_interval()
    assert aggregates.mean(x, y)[1:] == pytest.approx(welch, 1e-4)


@pytest.mark.parametrize(
    "env", [Market, Market(), lambda num_envs: gymnasium.vector.SyncVectorEnv([Market] * num_envs)]
)
def test_episodes_of_different_lengths_are_paired(env):
    result = pa.compare(
        RULES | {"random": "random"}, env, 12, log_info=["luck", "steps"], cost_limits={"fuel": 5}
    )
    luck = result["busy"].info["luck"]
    assert result.is_paired and len(set(luck)) == 12
    assert luck == result["idle"].info["luck"] == result["random"].info["luck"]
    expected = stats.ttest_rel(result["busy"].returns, result["idle"].returns).confidence_interval()
    found = result.difference("busy", "idle")
    assert found[1:] == pytest.approx(expected, 1e-4) and 1 < found.low < 2 < found.high < 3
    assert result.difference("idle", "busy", "info/steps") == (-2, -2, -2)
    assert result.mean("busy", "cost/fuel").value == 8 and result["idle"].costs == {"fuel": [2] * 12}


def test_an_instance_is_reset_once_for_each_episode():
    Market.resets.clear()
    pa.compare(RULES, Market(), 6)
    first = Market.resets[:6]
    assert None not in first and Market.resets == first + first + first[:5] + [None]


@pytest.mark.parametrize("source", ["own", "global"])
def test_an_environment_that_ignores_its_seed_gets_unpaired_intervals(source):
    with pytest.warns(UserWarning, match="does not repeat an episode"):
        result = pa.compare(RULES, Market, 8, env_kwargs={"source": source})
    ours, theirs = result["busy"].returns, result["idle"].returns
    assert not result.is_paired and "unpaired" in str(result) and len(set(theirs)) == 8
    welch = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert result.difference("busy", "idle")[1:] == pytest.approx(welch, 1e-4)


@pytest.mark.slow
def test_a_run_keeps_its_wrappers_and_a_rule_meets_its_task(train):
    own = {"wrappers": [f"{__name__}:Doubled"], "log_info": ["luck"]}
    run = train("a2c", Market, env_kwargs={"bonus": 5.0}, **own, **TINY)
    for env in (None, Market):
        result = pa.compare({"rule": lambda obs: 0 * obs.item(), "ours": run.dir}, env, 6)
        assert result.is_paired and result["ours"] == pa.evaluate(run.dir, 6)
        assert result["rule"].returns == pytest.approx(np.add(result["ours"].info["luck"], 10))
        assert result.metrics == ["return", "info/luck"]

    plain = train("a2c", Market, **TINY)
    assert pa.evaluate(pa.load(plain), 2) == pa.evaluate(plain, 2)
    with pytest.raises(pa.InputError, match=r"differ in env_kwargs\.bonus"):
        pa.compare({"a": run, "b": plain.agent})
    assert pa.compare({"a": run, "b": plain.agent}, episodes=2, env_kwargs={"bonus": 1}).is_paired
    clipped = train("a2c", Market, wrappers=[{"gymnasium.wrappers:ClipReward": {"max_reward": 1}}], **TINY)
    with pytest.raises(pa.InputError, match=r"change rewards.*ClipReward"):
        pa.compare({"a": clipped, "rule": idle})


class Metered(gymnasium.Wrapper):
    """Reports a toll, but only in the steps that have one."""

    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | ({"toll": 3.0} if action else {})


@pytest.mark.slow
def test_a_cost_that_the_environment_never_reports_is_left_out(train, monkeypatch, tmp_path):
    monkeypatch.setattr("parl_agents.envs.costs._TRIAL_STEPS", 50)
    wrappers = [f"{__name__}:Metered"]
    run = train("ppo", Market, wrappers=wrappers, cost_limits={"toll": 1}, eval_every=None, **TINY)
    assert list(pa.evaluate(run, 2).costs) == ["toll"] and pa.evaluate(run, 2, wrappers=[]).costs == {}
    result = pa.compare({"ours": run, "busy": busy}, episodes=2)
    assert math.isnan(result.mean("busy", "cost/toll").value) and "none" in str(result)
    result.plot(tmp_path / "a.svg")
    result = pa.compare({"ours": run, **RULES}, episodes=2, wrappers=wrappers)
    assert result["busy"].costs == {"toll": [12, 12]} and result["idle"].costs == {"toll": [0, 0]}
    assert result.is_paired


class Shelves(gymnasium.Env):
    """Pays the number of the shelf that is picked. The shelves 1 and 3 are there, and the action 4 waits."""

    observation_space = spaces.Dict(shelves=spaces.Box(0, 1, (4, 2)), shelves_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(5)
    obs: ClassVar[dict] = {"shelves": np.zeros((4, 2), np.float32), "shelves_mask": np.int8([0, 1, 0, 1])}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action), True, False, {}


class NoWaiting(gymnasium.Wrapper):
    def action_masks(self):
        return np.arange(5) < 4


@pytest.mark.slow
def test_random_play_draws_among_the_actions_that_are_known_to_be_valid(train):
    assert set(pa.evaluate("random", 40, env=Shelves).returns) == {0, 1, 2, 3, 4}
    assert set(pa.evaluate("random", 40, env=Shelves, pointer="shelves").returns) == {1, 3, 4}
    pointer, masked = {"encoder": "attention", "pointer": "shelves"}, {"wrappers": [f"{__name__}:NoWaiting"]}
    for settings, valid in [(pointer, {1, 3, 4}), (masked, {0, 1, 2, 3}), (pointer | masked, {1, 3})]:
        result = pa.compare(
            {"random": "random", "ours": train("a2c", Shelves, **settings, **TINY)}, episodes=40
        )
        assert set(result["random"].returns) == valid


@pytest.mark.slow
def test_someone_elses_run_needs_trust(train, monkeypatch, tmp_path):
    policies = {"theirs": train("a2c", Market, **TINY).dir, "rule": idle}
    monkeypatch.setenv("HOME", str(tmp_path))
    Market.resets.clear()
    with pytest.raises(pa.InputError, match=r"theirs: The run in .* refers to code"):
        pa.compare(policies, episodes=2)
    assert not Market.resets
    assert (
        pa.compare(policies, episodes=2, trust=True).is_paired and pa.compare(policies, Market, 2).is_paired
    )


@pytest.mark.slow
def test_teams_and_games(train):
    team = pa.compare({"a": "random", "b": idle}, "mpe2.simple_spread_v4:parallel_env", 2)
    assert team.is_paired and len(team["b"].agent_returns) == 3

    def first(obs, action_mask):
        return action_mask.argmax()

    run = train("a2c", "classic/tictactoe_v3", **TINY)
    assert pa.evaluate(first, 4, env="classic/tictactoe_v3", opponent=first).outcomes == [1, -1, 1, -1]
    games = pa.compare({"ours": run, "rule": first}, episodes=4)
    assert not games.is_paired and games.metrics == ["return", "win_rate"]
    assert len(pa.evaluate(first, 2, env="classic/tictactoe_v3", opponent=run.dir).outcomes) == 2


@pytest.mark.slow
def test_the_commands(tmp_path, capsys):
    env, name = f"{__name__}:Market", "$\\frac{<b>$\x1b"
    assert main(["eval", f"{__name__}:idle", env, "--episodes", "3", "--json"]) == 0
    alone = json.loads(capsys.readouterr().out)
    command = ["compare", f"{name}={__name__}:idle", "random", "--env", env, "--episodes", "3"]
    assert main([*command, "--json", "--out", str(tmp_path / "a.svg")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["policies"][name]["returns"] == alone["returns"]
    [difference] = found["differences"]
    assert difference["value"] == pytest.approx(
        alone["mean_return"] - found["policies"]["random"]["mean_return"]
    )
    assert "$\\frac{&lt;b&gt;$\\x1b - random" in (tmp_path / "a.svg").read_text()
    assert main(command) == 0 and "$\\frac{<b>$\\x1b - random" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval random", "has no environment"),
        ("eval math:pi CartPole-v1", "must be a function"),
        ("eval math:sin CartPole-v1 --stochastic", "its own noise"),
        ("eval random CartPole-v1 --set cost_limits.fuel=1", "never had"),
        ("compare random --env CartPole-v1", "two or more"),
        ("compare random random --env CartPole-v1", "NAME=POLICY"),
        ("compare random b=random --env CartPole-v1 --best", "for a run's folder"),
        ("compare random b=random --env CartPole-v1,CartPole-v1 --out a.txt", "must end in"),
        ("compare random nowhere --env CartPole-v1", "not a run folder"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(arguments.split()) == 2 and message in capsys.readouterr().err
