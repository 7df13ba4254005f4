"""Evaluation measures what was asked, and disturbs nothing."""

import json
import random
import shutil
from functools import partial

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter, Strict, same_weights

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config.config import Config
from parl_agents.envs.environment import Environment
from parl_agents.training import evaluation

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6, "compile": False}
BOX = spaces.Box(-1, 1, (1,))


class Split(Counter):
    def __init__(self, split="none", length=3):
        super().__init__(length, reward={"none": 0, "train": 1, "test": 10}[split])


gymnasium.register("HeldOut-v0", Split, kwargs={"split": "test"})


@pytest.mark.slow
def test_what_is_passed_wins_over_the_stored_arguments(train, warned):
    run = train("a2c", Split, env_kwargs={"split": "train", "length": 2}, **TINY).dir
    for passed, score in [
        ({}, 2),
        ({"env": Split}, 2),
        ({"env": partial(Split, split="test")}, 20),
        ({"env": partial(Split, "test")}, 20),
        ({"env": "HeldOut-v0"}, 20),
        ({"env": lambda: Split("test")}, 30),
        ({"env_kwargs": {"split": "test"}}, 20),
        ({"env": partial(Split, split="test"), "env_kwargs": {"length": 5}}, 50),
    ]:
        assert pa.evaluate(run, 1, **passed).returns == [score], passed
    assert pa.make_env(run, env=partial(Split, split="test")).reward == 10
    with pytest.raises(pa.InputError, match="splt"):
        pa.evaluate(run, 1, env_kwargs={"splt": "test"})
    assert not warned()
    pa.resume(run, 24, env=partial(Split, split="test"), quiet=True)
    assert "['split'] override" in warned()


def test_another_atari_id_brings_its_own_sticky_actions():
    config = Config.parse({"algorithm": "ppo", "env": "PongNoFrameskip-v4", "sticky_actions": 0.0})
    assert config.find_env("ALE/Pong-v5").settings.sticky_actions == 0.25
    assert config.find_env(env_kwargs={"repeat_action_probability": 0.5}).settings.sticky_actions == 0.5


class Duel(ParallelEnv):
    """One step of a zero-sum game: left wins `stake` and what right plays."""

    metadata = {"name": "duel"}  # noqa: RUF012
    possible_agents = ("left", "right")

    def __init__(self, stake=1):
        self.stake = stake

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, won = [], float(self.stake + actions["right"])
        return {}, {"left": won, "right": -won}, dict.fromkeys(actions, True), {}, {}


@pytest.mark.parametrize("policies", ["shared", "separate"])
def test_an_opponent_takes_the_place_of_an_agent_that_learned(train, policies):
    run = train("a2c", Duel, policies=policies, **TINY).dir
    for role, won in [(lambda obs: 4, 5), (lambda obs: 2, 3), ("inactive", 1)]:
        result = pa.evaluate(run, 1, fixed_agents={"right": role})
        assert result.returns == [won] and result.agent_returns == {
            "left": [won],
            "right": [-won],
        }
    with pytest.raises(pa.InputError, match="Did you mean 'right'"):
        pa.evaluate(run, 1, fixed_agents={"rigth": "inactive"})
    with pytest.raises(pa.InputError, match="cannot change within a run"):
        pa.resume(run, 24, fixed_agents={"right": lambda obs: 4})


@pytest.mark.slow
def test_a_fixed_agent_can_be_replaced_by_any_other(train):
    earlier = train("a2c", lambda: Strict(BOX, spaces.Discrete(5)), seed=1, **TINY)
    move = earlier.agent.predict([[0.0]])[0]
    frozen = {"right": {"run": earlier.dir}}
    with_frozen = train("a2c", Duel, fixed_agents=frozen, **TINY).dir
    with_script = train("a2c", Duel, fixed_agents={"right": lambda obs: (move + 1) % 5}, **TINY).dir
    assert pa.evaluate(with_frozen, 1).returns == [1 + move]
    assert pa.evaluate(with_script, 1, fixed_agents=frozen).returns == [1 + move]
    other = {"right": lambda obs: (move + 2) % 5}
    assert pa.evaluate(with_frozen, 1, fixed_agents=other).returns == [1 + (move + 2) % 5]
    with pytest.raises(pa.InputError, match="only one agent"):
        pa.load(earlier.dir, fixed_agents=other)


@pytest.mark.slow
def test_a_search_goes_by_those_who_learn(tmp_path, capsys):
    (tmp_path / "space.yaml").write_text("env_kwargs: [{stake: 7}]")
    flags = ["--steps", "8", "--set", "fixed_agents.right=inactive", "--set", "num_envs=2", "--trials", "1"]
    flags += ["--set", "compile=false"]
    files = ["--space", str(tmp_path / "space.yaml"), "--out", str(tmp_path / "search")]
    assert main(["tune", "a2c", "test_evaluation:Duel", *flags, *files]) == 0
    assert "Best: trial 0, return 7.00" in capsys.readouterr().out


class Careless(Counter):
    """Draws from all three global streams, even as it is made."""

    def __init__(self):
        super().__init__(length=4 + 0 * np.random.randint(9))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, action + np.random.random() + random.random() + float(paddle.rand([])), *rest


@pytest.mark.slow
@settings(
    max_examples=6, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    case=st.sampled_from(
        [("ppo", {"epochs": 1}), ("a2c", {"memory": "gru"}), ("dqn", {"learning_starts": 40})]
    ),
    seed=st.integers(0, 1000),
    every=st.integers(1, 30),
    stochastic=st.booleans(),
)
def test_a_run_with_evaluation_ends_on_the_weights_of_one_without(
    train, tmp_path_factory, case, seed, every, stochastic
):
    (algorithm, more), out, scores = case, tmp_path_factory.mktemp("run"), []
    common = TINY | more | {"steps": 48, "seed": seed, "hidden_sizes": [8], "eval_episodes": 2}

    def look(update):
        if update.steps > 12:
            scores.append(pa.evaluate(out, 2, stochastic=stochastic).mean_return)
            pa.load(out)

    plain = train(algorithm, Careless, **common)
    watched = train(
        algorithm, Careless, out=out, eval_every=every, checkpoint_seconds=0, callback=look, **common
    )
    assert len(scores) == 3 and same_weights(plain.agent.get_weights(), watched.agent.get_weights())


class Licensed(Counter):
    """Allows `seats` copies in a process."""

    taken = 0

    def __init__(self, seats=1):
        if Licensed.taken >= seats:
            raise RuntimeError("no free seat")
        Licensed.taken += 1
        super().__init__(length=None)

    def close(self):
        Licensed.taken -= 1


@pytest.mark.slow
def test_evaluation_opens_no_more_copies_than_training_did(train):
    run = train("a2c", Licensed, **TINY | {"num_envs": 1}).dir
    lengths = pa.evaluate(run, 12).lengths
    wide = train("a2c", Licensed, env_kwargs={"seats": 3}, **TINY | {"num_envs": 3}).dir
    assert len(set(lengths)) > 2 and pa.evaluate(wide, 12).lengths == lengths and Licensed.taken == 0


@pytest.mark.slow
def test_a_simulator_of_one_copy_is_evaluated_in_training_as_the_error_says(train, tmp_path):
    with pytest.raises(pa.TrainingError, match=r"eval_every needs a copy.*no free seat.*set actors"):
        train("a2c", Licensed, out=tmp_path / "a", eval_every=6, **TINY | {"num_envs": 1})
    assert pa.resume(tmp_path / "a", actors=1, quiet=True).summary["status"] == "finished"


@pytest.mark.parametrize(
    ("trained", "found"),
    [
        ((BOX, spaces.Box(0, 10, (1,))), (BOX, BOX)),
        ((BOX, BOX), (BOX, spaces.Box(-1, 1, (1,), np.int64))),
        ((BOX, BOX), (BOX, spaces.MultiBinary(1))),
        ((BOX, spaces.Discrete(3)), (BOX, spaces.Discrete(3, start=-1))),
        ((spaces.Discrete(3, start=1), BOX), (spaces.Discrete(3), BOX)),
    ],
)
def test_other_spaces_are_refused_with_both_named(train, trained, found):
    run = train("a2c", partial(Strict, *trained), **TINY).dir
    with pytest.raises(pa.InputError) as refusal:
        pa.evaluate(run, 1, env=partial(Strict, *found))
    assert all(
        str(a) in str(refusal.value) and str(b) in str(refusal.value)
        for a, b in zip(trained, found, strict=True)
        if a != b
    )


def test_wider_bounds_and_endless_episodes_are_played_with_a_warning(train, warned, monkeypatch):
    run = train("a2c", partial(Strict, BOX, BOX), **TINY).dir
    wider = spaces.Box(-2, 2, (1,))
    assert pa.evaluate(run, 1, env=partial(Strict, wider, BOX)).lengths == [5] and not warned()
    monkeypatch.setattr(evaluation, "MOST_STEPS", 3)
    assert pa.evaluate(run, 1, env=partial(Strict, BOX, wider)).lengths == [3]
    assert "keeps to the bounds" in warned() and "cut off after 3 steps" in warned()


class Unmasked(gymnasium.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


@pytest.mark.slow
def test_a_run_with_masks_says_so_and_its_agents_expect_them(train, capsys, warned):
    run = train("a2c", "Taxi", quiet=False, **TINY)
    assert "with action masks" in capsys.readouterr().out
    assert run.agent.expects_mask and pa.load(run.dir).expects_mask
    pa.evaluate(run.dir, 1)
    assert not warned()
    with pytest.raises(pa.InputError, match="trained with action masks"):
        pa.evaluate(run.dir, 1, env=lambda: Unmasked(gymnasium.make("Taxi-v4")))
    team = pa.load(train("a2c", "teams:Signs", **TINY).dir).policies
    assert {name for name in team if getattr(team[name], "expects_mask", False)} == {"picker"}


class Fading(Counter):
    """Each new copy pays less, so each evaluation is worse than the one before."""

    copies = 0

    def __init__(self):
        Fading.copies += 1
        super().__init__(reward=-Fading.copies)


@pytest.mark.slow
def test_evaluation_during_training_keeps_the_best_and_changes_no_weight(train):
    plain, watched = (
        train("ppo", "CartPole-v1", **TINY | {"steps": 60, "compile": "auto"}, eval_episodes=2, **more)
        for more in ({}, {"eval_every": 20})
    )
    assert same_weights(plain.agent.get_weights(), watched.agent.get_weights())
    run = train("a2c", Fading, **TINY | {"steps": 84}, eval_every=30, eval_episodes=1)
    events = EventAccumulator(str(run.dir)).Reload().Scalars("eval_return")
    assert [event.step for event in events] == [36, 60, 84] and events[0].value > events[1].value
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == ["best-000000000036"]


def test_a_callback_logs_and_stops_and_tensorboard_forgets_what_was_done_again(train):
    def callback(update):
        update.metrics["mine"] = np.float32(len(update.episodes))
        return update.steps == 24

    run = train("a2c", Counter, **TINY | {"steps": 36}, callback=callback, checkpoint_seconds=0)
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 24)
    assert json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["mine"] == 4
    shutil.rmtree(run.dir / "checkpoints" / "step-000000000024")
    pa.resume(run.dir, quiet=True)
    assert [event.step for event in EventAccumulator(str(run.dir)).Reload().Scalars("episodes")] == [
        12,
        24,
        36,
    ]


def test_a_function_plays_one_episode_in_each_environment_up_to_the_limit():
    environment = Environment(Counter, env_kwargs={"length": 3})
    player = evaluation.StandIn.of_function(environment, lambda obs: 0)
    for limit, length in [(9, 3), (3, 3), (2, 2)]:
        reset, *steps = evaluation.play(player, environment, [0, 1], limit)
        assert not any(reset) and len(steps) == length
        assert {i: episode.length for i, episode in steps[-1].episodes.items()} == {0: length, 1: length}
