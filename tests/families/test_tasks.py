"""One policy on several tasks."""

import collections
import csv
import functools
import json

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box, Discrete
from teams import Signs

import parl_agents as pa
from parl_agents import cli
from parl_agents.data.rollout import Episode
from parl_agents.envs import Environment
from parl_agents.envs.adapters.atari import AtariVector
from parl_agents.training.stats import RunStats

POLES = ["CartPole-v1", "gymnasium.envs.classic_control:CartPoleEnv"]
TINY = {"rollout_steps": 8, "hidden_sizes": [8], "compile": False, "quiet": True}


class Cue(gymnasium.Env):
    """Pays `pay` for the action that the observation shows, or if `is_mirrored` for the other one."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, pay=1.0, length=4, is_mirrored=False):
        self.pay, self.length, self.is_mirrored = pay, length, is_mirrored

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        self.steps += 1
        reward, ends = self.pay * (action == self.cue ^ self.is_mirrored), self.steps == self.length
        return self._show(), reward, ends and self.is_mirrored, ends, {"is_success": reward > 0}

    def _show(self):
        self.cue = int(self.np_random.integers(2))
        return np.eye(2, dtype=np.float32)[int(self.is_mirrored)] * (2 * self.cue - 1)


def small():
    return Cue()


def large():
    return Cue(1024.0, 2, is_mirrored=True)


def steps_by_task(run):
    steps = collections.Counter()
    with (run / "episodes.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            steps[row["task"].rpartition(":")[2]] += int(row["length"])
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["impala", "ppo"])
def test_popart_learns_both_tasks_whose_rewards_differ_a_thousandfold(algorithm, tmp_path):
    settings = {"rollout_steps": 8, "num_envs": 32, "learning_rate": 0.01, "hidden_sizes": [32]}
    run = pa.train(
        algorithm, [small, large], steps=4096, eval_every=2048, out=tmp_path, quiet=True, **settings
    )
    names = [f"{__name__}:small", f"{__name__}:large"]
    result = pa.evaluate(run.dir, 3, best=True)
    assert result.score == dict(zip(names, [4, 2048], strict=True))
    assert [run.summary[f"eval_return/{name}"] for name in names] == [4, 2048]
    assert run.summary["mean_return"] == sum(run.summary[f"mean_return/{name}"] for name in names) / 2
    assert run.summary[f"mean_length/{names[1]}"] == 2
    assert steps_by_task(run.dir) == {"small": 2048, "large": 2048}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["impala", "ppo"])
def test_a_resumed_run_equals_one_that_never_stopped(algorithm, tmp_path):
    tasks = [functools.partial(Cue, 1.0, 5), lambda: Cue(50.0, 3, True)]
    whole = pa.train(algorithm, tasks, steps=192, num_envs=4, out=tmp_path / "whole", **TINY)
    stop = {"callback": lambda update: update.steps == 96}
    half = pa.train(algorithm, tasks, steps=192, num_envs=4, out=tmp_path / "half", **stop, **TINY)
    with pytest.raises(pa.InputError, match="tasks are Cue#1, Cue#2, and cannot change to a single one"):
        pa.resume(half.dir, env=tasks[0], quiet=True)
    resumed = pa.resume(half.dir, env=tasks, quiet=True)
    np.testing.assert_equal(resumed.agent.get_weights(), whole.agent.get_weights())
    assert resumed.summary["mean_return/Cue#2"] == whole.summary["mean_return/Cue#2"]
    assert list(pa.evaluate(resumed.agent, 1).tasks) == ["Cue#1", "Cue#2"]


@pytest.mark.slow
def test_data_parallel_workers_with_different_tasks_keep_equal_shares_and_one_policy(tmp_path):
    tasks, seen = [small, large, functools.partial(Cue, 7.0)], []
    settings = {
        "num_envs": 3,
        "actors": 2,
        "data_parallel": True,
        "callback": lambda u: seen.append(u.metrics),
    }
    run = pa.train("impala", tasks, steps=96, out=tmp_path, **settings, **TINY)
    assert steps_by_task(run.dir) == {"small": 32, "large": 32, "Cue": 32}
    assert run.agent.alg.value_statistics.unit == pytest.approx([1, 1024, 7])
    assert seen[-1]["popart_std/Cue"] == run.agent.alg.value_statistics.scale[2]


@pytest.mark.parametrize("actors", [1, 2, 4, 5, 6])
def test_the_shares_are_equal_for_any_number_of_actors(actors):
    environment, tasks = Environment([small, large, Cue]), []
    for share in np.array_split(range(6), actors):
        tasks += environment.starting_at(share[0]).make_vector(share.tolist()).task.tolist()
    assert sorted(tasks) == [0, 0, 1, 1, 2, 2]


@pytest.mark.slow
def test_the_tools_take_all_tasks_or_one(tmp_path, capsys):
    run = pa.train("ppo", ", ".join(POLES), steps=32, num_envs=2, out=tmp_path / "both", **TINY)
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["env"] == ",".join(POLES)
    capsys.readouterr()
    cli.main(["eval", str(run.dir), "--episodes", "2", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert len(printed["returns"]) == 4
    assert printed["tasks"][POLES[0]]["returns"] == pa.evaluate(run.dir, 2, env=POLES[0]).returns
    with pytest.raises(pa.InputError, match=r"several tasks: CartPole-v1, .* Choose one"):
        pa.make_env(run.dir)
    assert pa.make_env(run.dir, env=POLES[0]).spec.id == POLES[0]

    obs, slowly = np.random.default_rng(0).normal(size=(5, 4)), {"learning_rate": 1e-12, "steps": 16}
    one = pa.train("ppo", [POLES[0]], init_from=run.dir, num_envs=2, out=tmp_path / "one", **slowly, **TINY)
    again = pa.train("ppo", POLES, init_from=one.dir, num_envs=2, out=tmp_path / "again", **slowly, **TINY)
    assert one.agent.config.env == POLES[0] and not one.agent.alg.settings.popart
    assert again.agent.act(obs).info["value"].shape == (5, 2)
    for name, array in run.agent.get_weights().items():
        if name.startswith("actor."):
            np.testing.assert_allclose(again.agent.get_weights()[name], array, atol=1e-6)


@pytest.mark.slow
def test_atari_games_share_the_full_action_set_in_ales_vector_environment():
    environment = Environment("ALE/Pong-v5,ALE/Breakout-v5")
    assert environment.action_space == Discrete(18)
    assert environment.settings.env_kwargs == {"full_action_space": True}
    assert environment.kinds[-1] == "atari"
    vector = environment.make_vector([0, 1])
    assert [type(part) for _, part in vector._parts] == [AtariVector] * 2
    vector.close()


def test_instances_are_one_parallel_environment_each(tmp_path):
    run = pa.train("impala", [small(), large()], steps=16, out=tmp_path, **TINY)
    assert steps_by_task(run.dir) == {"Cue#1": 8, "Cue#2": 8}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        (
            "ppo",
            "CartPole-v1,Acrobot-v1",
            {},
            r"observation space.*\(6,\).*action space, which is Discrete\(2\)",
        ),
        ("ppo", ["CartPole-v1", "CartPole"], {}, "Tasks 1 and 2 are the same"),
        ("ppo", [small, large, small], {}, "Tasks 1 and 3 are the same"),
        ("ppo", [], {}, "empty"),
        ("ppo", [Signs, small], {}, "teams:Signs has several agents"),
        ("ppo", [small, "Nope-v0"], {}, "Nope"),
        ("ppo", [small, large], {"num_envs": 5}, "such as 6"),
        ("dqn", [small, large], {}, "dqn learns one task.*These algorithms would work: impala, ppo"),
        ("a2c", [small, large], {}, "a2c learns one task"),
    ],
)
def test_what_cannot_be_learned_together_is_refused(algorithm, env, settings, message, tmp_path):
    with pytest.raises(pa.InputError, match=message):
        pa.train(algorithm, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_neither_the_largest_nor_the_most_frequent_returns_choose_the_best():
    stats = RunStats(tasks={"rare": RunStats(), "large": RunStats()})

    def play(task, score, times):
        for _ in range(times):
            stats.add_episode(Episode(score, 1, task=task))

    play("large", 0.0, 1)
    play("large", 1000.0, 100)
    play("rare", 0.0, 19)
    assert stats.score is None
    play("rare", 0.0, 1)
    stats.set_best(stats.score)
    play("rare", 1.0, 20)
    play("large", 900.0, 100)
    assert stats.mean_return == 450.5 < stats.best_return
    assert stats.is_best(stats.score)
    stats.set_best(stats.score)
    assert not stats.is_best({"rare": 0.5, "large": 1000.0})
