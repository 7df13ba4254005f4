"""A policy's value from logs, held against exact values."""

import json

import numpy as np
import pyarrow
import pytest

import parl_agents as pa
from parl_agents.cli import main

RANDOM = np.random.default_rng(0)
MOVES, REWARDS = RANDOM.dirichlet(np.ones(5) / 2, (5, 2)), RANDOM.random((5, 2))
CHOICE = np.array([0, 1, 1, 0, 1])


def chain(episodes=300, length=20, ends=False):
    """Return the logs of random play in five states. With `ends`, reaching the last one terminates."""
    random, rows = np.random.default_rng(1), []
    for _ in range(episodes):
        state = 0
        for t in range(length):
            following = MOVES[state, action := random.integers(2)].cumsum().searchsorted(random.random())
            rows.append((state, action, REWARDS[state, action], ends and following == 4, t == length - 1))
            if rows[-1][3]:
                break
            state = following
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    return {key: np.array(column) for key, column in zip(keys, zip(*rows, strict=True), strict=True)}


def exact(gamma, steps, ends=False, choice=CHOICE):
    values, states = np.zeros(5), np.arange(5)
    for _ in range(steps):
        values = REWARDS[states, choice] + gamma * MOVES[states, choice] @ (
            values * ((states < 4) | (not ends))
        )
    return values[0]


def rule(obs):
    return CHOICE[obs]


@pytest.mark.parametrize(
    ("gamma", "horizon", "ends", "steps"),
    [
        (0.9, None, False, 200),
        (0.9995, None, False, 20_000),
        (1, None, False, 20),
        (0.9, 3, False, 3),
        (0.95, None, True, 200),
        (0, None, False, 1),
    ],
)
def test_a_table_gives_the_exact_value_past_time_limits(gamma, horizon, ends, steps):
    found, true = (
        pa.estimate(rule, chain(3000 if ends else 300, ends=ends), gamma=gamma, horizon=horizon),
        exact(gamma, steps, ends),
    )
    assert found.value == pytest.approx(true, rel=0.04) and found.outside == 0
    assert found.interval[0] - 1e-6 <= true <= found.interval[1] + 1e-6 < found.interval[0] + 0.2 * true
    assert found.episode_return == pytest.approx(exact(gamma, min(steps, 20), ends), rel=0.04)


def test_the_logged_return_is_the_mean_of_the_episodes():
    log = chain(50, ends=True)
    episodes = np.split(log["rewards"], np.flatnonzero(log["terminals"] | log["timeouts"]) + 1)[:-1]
    expected = np.mean([sum(0.9**t * reward for t, reward in enumerate(one)) for one in episodes])
    found = pa.estimate("random", log, gamma=0.9)
    assert found.logged_return == pytest.approx(expected) and f"{expected:.5g}" in str(found)


def test_episodes_that_terminate_by_a_hidden_clock_have_their_finite_value():
    log = chain()
    log["dones"] = log.pop("timeouts") | log.pop("terminals")
    assert pa.estimate(rule, log, gamma=0.99).value == pytest.approx(exact(0.99, 20), rel=0.03)


@pytest.mark.parametrize(("ends", "length"), [(False, 20), (True, 500)])
def test_a_table_with_ids_alone_gives_the_return_of_whole_episodes(ends, length, recwarn):
    log = chain(1500 if ends else 300, length, ends)
    is_last = log.pop("terminals") | log.pop("timeouts")
    table = pyarrow.table(log | {"episode": is_last.cumsum() - is_last})
    found, random = pa.estimate(rule, table, gamma=1), pa.estimate("random", table, gamma=1)
    assert found.value == found.episode_return == pytest.approx(exact(1, length, ends), rel=0.05)
    assert found.logged_return == pytest.approx(log["rewards"].sum() / is_last.sum())
    assert random.value == pytest.approx(found.logged_return, rel=0.05) and not recwarn


def test_images_give_the_value_of_the_states_that_they_show():
    log, frames = chain(40), np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
    log["observations"] = frames[log["observations"]]
    found = pa.estimate(lambda obs: CHOICE[(frames == obs).all((1, 2, 3)).argmax()], log, gamma=0.9)
    assert found.value == pytest.approx(exact(0.9, 200), rel=0.05)


def test_the_number_of_the_step_stands_in_for_a_hidden_state():
    # Action 1 pays only in the first half of an episode, where the logs mostly take it.
    early = np.arange(4000) % 10 < 5
    actions = (np.random.default_rng(0).random(4000) < np.where(early, 0.8, 0.2)).astype(int)
    log = {"observations": np.roll(actions, 1), "actions": actions, "rewards": actions * early}
    log |= {"terminals": np.zeros(4000), "timeouts": np.arange(4000) % 10 == 9}
    assert pa.estimate(lambda obs: 1, log, gamma=1, horizon=9).value == pytest.approx(5, rel=0.02)


def test_masks_reach_the_policy():
    log = chain()
    log["action_masks"] = np.eye(2)[CHOICE[log["observations"]]]
    assert pa.estimate("random", log, gamma=0.9).value == pytest.approx(exact(0.9, 200), rel=0.03)


def test_actions_that_were_never_logged_widen_the_interval_until_it_covers():
    log = chain()
    log["actions"][:] = 0
    found = pa.estimate(lambda obs: 1, log, gamma=0.9, action_space=2)
    assert found.outside == 1 and found.action_distance > 0.9
    assert found.interval == pytest.approx((10 * REWARDS.min(), 10 * REWARDS.max()), rel=1e-3)


def tank(unit=1.0, episodes=40):
    """Return logs of x' = 0.9 x + 0.5 u + noise with the reward -x², beside a sensor of noise."""
    random, rows = np.random.default_rng(0), []
    for day in range(episodes):
        x = 2.0
        for _ in range(50):
            u = random.normal(-0.5 * x, 1)
            rows.append((day, unit * x, random.normal() / unit, unit * u, -unit * x * x))
            x = 0.9 * x + 0.5 * u + random.normal(0, 0.3)
    return pyarrow.table(dict(zip(("day", "x", "noise", "u", "r"), np.transpose(rows), strict=True)))


COLUMNS = {"observations": ["x", "noise"], "actions": "u", "rewards": "r", "episode": "day"}


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "unit", "ends"), [(0.2, 1e-4, None), (1.0, 1e4, "truncated")])
def test_a_continuous_task_has_its_analytic_value_in_any_units(gain, unit, ends):
    square, true = 4.0, 0.0
    for t in range(200 if ends else 50):
        true, square = true - 0.9**t * square, (0.9 - 0.5 * gain) ** 2 * square + 0.09
    found = pa.estimate(lambda obs: -gain * obs[0], tank(unit), columns=COLUMNS | {"ends": ends}, gamma=0.9)
    assert found.value / unit == pytest.approx(true, rel=0.1)
    assert found.interval[0] <= true * unit <= found.interval[1] and found.outside < 0.1


@pytest.mark.slow
def test_a_reward_that_only_the_last_row_pays_counts():
    random = np.random.default_rng(0)
    log = {"day": np.arange(1200) // 12, "x": random.random(1200), "noise": random.random(1200)}
    log["u"] = random.random(1200)
    log["r"] = 10 * log["u"] * (np.arange(1200) % 12 == 11)
    found = pa.estimate(lambda obs: 0.8, pyarrow.table(log), columns=COLUMNS, gamma=1)
    assert found.value == pytest.approx(8, rel=0.15) and found.logged_return == pytest.approx(
        log["r"].sum() / 100
    )


def test_what_cannot_be_estimated_is_refused():
    log = chain(20)
    shuffled = log | {"next_observations": np.roll(log["observations"], 7)}
    for dataset, keywords, cause in [
        (None, {}, "needs the logs"),
        (log, {"gamma": 2}, "for gamma"),
        (log, {"best": True}, "for a run's folder"),
        (shuffled, {}, "do not follow one another"),
        ({key: log[key] for key in ("observations", "actions")}, {}, "rewards is missing"),
    ]:
        with pytest.raises(pa.InputError, match=cause):
            pa.estimate(rule, dataset, **keywords)


@pytest.mark.slow
def test_a_run_without_an_environment_keeps_the_checkpoint_of_the_best_estimate(tmp_path, capsys):
    np.savez(path := tmp_path / "log.npz", **chain())

    def spoil(update):
        if update.steps == 150:
            update.agent.set_weights(
                {k: -x if "preproc" not in k else x for k, x in update.agent.get_weights().items()}
            )

    settings = {
        "steps": 160,
        "estimate_every": 50,
        "gamma": 0.5,
        "hidden_sizes": [16, 16],
        "learning_rate": 0.02,
    }
    run = pa.train("iql", dataset=path, out=tmp_path / "run", quiet=True, callback=spoil, **settings)
    lines = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
    values = [line["held_out_value"] for line in lines if "held_out_value" in line]
    assert len(values) == 4 and values[-1] < max(values)
    pa.resume(run.dir, 170, quiet=True)
    assert main(["estimate", str(run.dir), "--best", "--json"]) == 0
    found, choice = (
        json.loads(capsys.readouterr().out),
        pa.load(run.dir, best=True).act(np.arange(5), greedy=True),
    )
    assert found["value"] == pytest.approx(exact(0.5, 50, choice=choice.action), rel=0.03)
    assert found["value"] == pytest.approx(max(values), rel=0.03)


def test_a_rule_may_change_its_observation():
    def changing(obs):
        obs -= 3
        return CHOICE[int(obs[0]) + 3]

    logs = chain(60)
    logs["observations"] = logs["observations"][:, None].astype(np.float32)
    assert pa.estimate(changing, logs).value == pa.estimate(lambda obs: CHOICE[int(obs[0])], logs).value


def test_a_pair_that_was_logged_once_leaves_the_value_in_doubt():
    """Action 1 paid 5 the one time that it was tried. That says little about its mean."""
    actions = np.arange(200) == 0
    rewards = np.where(actions, 5.0, np.arange(200) % 7 - 3.0)
    logs = {"observations": np.zeros((200, 1)), "actions": actions.astype(int), "rewards": rewards}
    logs |= {"terminals": np.ones(200), "timeouts": np.zeros(200)}
    seldom, often = (pa.estimate(lambda obs, one=one: one, logs) for one in (1, 0))
    assert seldom.value == 5 and seldom.interval[0] == -3 and -0.5 < often.interval[0] < 0


def test_a_runs_columns_in_another_order_are_refused(tmp_path):
    logs = chain(10)
    table = pyarrow.table(logs | {"x": RANDOM.random(200), "y": RANDOM.random(200)})
    columns = {
        "observations": ["x", "y"],
        "actions": "actions",
        "rewards": "rewards",
        "truncated": "timeouts",
    }
    run = pa.train("bc", dataset=table, columns=columns, steps=2, hidden_sizes=[4], out=tmp_path, quiet=True)
    with pytest.raises(pa.InputError, match="in that order"):
        pa.estimate(run.dir, table, columns=columns | {"observations": ["y", "x"]})
