"""A run's returns and its metrics from `info` reach the summary, the logs and the terminal."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from run_files import episode_rows, episodes, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Cue, Shop

import parl_agents as pa
from parl_agents.cli import main

TINY = {"num_envs": 2, "rollout_steps": 6}
ONE_ENV = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": [8]}


class Duel(ParallelEnv):
    """One step, in which `hero` wins from `rival` one more than its action."""

    metadata = {"name": "duel"}  # noqa: RUF012
    possible_agents = ("hero", "rival")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, won = [], 1.0 + actions["hero"]
        return (
            {},
            {"hero": won, "rival": -won},
            dict.fromkeys(actions, True),
            dict.fromkeys(actions, False),
            {},
        )


@pytest.mark.slow
def test_a_zero_sum_game_against_a_fixed_agent_is_scored_by_those_who_learn(train, capsys):
    settings = {"fixed_agents": {"rival": "inactive"}, "steps": 2400, "learning_rate": 0.03} | TINY
    run = train("a2c", Duel, until_return=2, quiet=False, **settings)
    assert (run.summary["status"], run.summary["mean_return"]) == ("reached_return", 2)
    assert run.summary["mean_return/rival"] == -2
    assert capsys.readouterr().out.endswith("return 2.00  length 1\n")
    assert next(run.dir.glob("checkpoints/best-*")).name == f"best-{run.summary['steps']:012d}"
    assert episodes(run.dir)[-1][1] == "2.0"
    pa.resume(run.dir, run.summary["steps"] + 12, eval_every=12, eval_episodes=1, quiet=True)
    assert json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["eval_return"] == 2


@pytest.mark.slow
def test_metrics_from_info_reach_every_log(train, tmp_path, capsys):
    seen = []
    run = train(
        "a2c",
        Shop,
        steps=60,
        log_info=["cost"],
        quiet=False,
        callback=lambda update: seen.extend(update.episodes),
        **ONE_ENV,
    )
    assert (
        [float(row["info/cost"]) for row in episode_rows(run.dir)]
        == [one.info["cost"] for one in seen]
        == [*range(1, 31)]
    )
    assert [row["info/is_success"] for row in episode_rows(run.dir)[:5]] == ["", "", "", "1.0", ""]
    for found in (run.summary, metrics(run.dir)[-1]):
        assert (found["info/cost"], found["success_rate"], found["mean_length"]) == (20.5, 0.25, 2)
    assert EventAccumulator(str(run.dir)).Reload().Scalars("info/cost")[-1].value == 20.5
    assert "length 2  success 25%" in capsys.readouterr().out

    assert main(["plot", str(run.dir), "--out", str(tmp_path / "all.svg")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-2] for line in lines[1:6:2]] == ["2.0", "20.5", "0.25"]
    assert main(["plot", str(run.dir), "--out", str(tmp_path / "one.svg"), "--y", "info/cots"]) == 2
    assert "Did you mean 'info/cost'" in capsys.readouterr().err


def test_episodes_before_the_first_success_count_as_failures(train):
    assert train("a2c", Shop, steps=8, **ONE_ENV).summary["success_rate"] == 0.25


@pytest.mark.slow
def test_a_resumed_run_can_log_more(train):
    run = train("a2c", Shop, steps=4, **ONE_ENV)
    pa.resume(run.dir, 8, log_info=["price"], quiet=True)
    assert [(row["return"], row["info/price"]) for row in episode_rows(run.dir)] == [("2.0", "")] * 2 + [
        ("2.0", "1.0")
    ] * 2


def test_small_returns_keep_their_digits(train, capsys):
    train("a2c", Cue, steps=64, quiet=False, env_kwargs={"pay": 0.0, "base_pay": 0.00123})
    assert "return 0.0012 " in capsys.readouterr().out
