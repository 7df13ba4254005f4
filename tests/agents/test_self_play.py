"""Turn-based games: what a player is paid, who it plays against, and how it is scored."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from games import NeverLeaves, Nim, Scheduled, perfect_nim
from PIL import Image, ImageSequence
from toys import same_weights, totals

import parl_agents as pa
from parl_agents.actors import start_actors
from parl_agents.agents.self_play import OpponentPool
from parl_agents.cli import main
from parl_agents.data.rollout import Episode
from parl_agents.envs import Environment
from parl_agents.envs.adapters.turn_based import TurnBasedVector

SMALL = {"num_envs": 16, "rollout_steps": 8, "hidden_sizes": [32]}


def rollouts(train, steps, **env_kwargs):
    """By policy, of one copy."""
    agent = train("a2c", Scheduled, steps=1, num_envs=1, env_kwargs=env_kwargs).agent
    environment = Environment(Scheduled, env_kwargs=env_kwargs)
    with start_actors(agent, None, environment, num_envs=1, rollout_steps=steps) as actors:
        experience = actors.next()
    return experience, {name: part.rollouts[0] for name, part in experience.by_policy.items()}


def naive_steps(order, player):
    """The move's number, and all that is paid from that move until the player's next."""
    turns = [k for k, name in enumerate(order) if name == player]
    factor = "abc".index(player) + 1
    ends = [*turns[1:], len(order)]
    return [(k, sum(factor * 10.0**j for j in range(k, end))) for k, end in zip(turns, ends, strict=True)]


@pytest.mark.parametrize("truncates", [False, True])
def test_a_players_reward_is_all_that_arrives_before_its_next_turn(train, truncates):
    experience, by_policy = rollouts(train, 7, truncates=truncates)
    [rollout] = by_policy.values()
    expected = [step for player in "abc" for step in naive_steps("abbcaca", player)]
    assert list(zip(rollout.obs[:-1, 0, 0], rollout.reward[:, 0], strict=True)) == expected
    ends, others = (rollout.truncated, rollout.terminated)[:: 1 if truncates else -1]
    assert np.flatnonzero(ends).tolist() == [2, 4, 6] and not others.any()
    assert rollout.final_obs.tolist() == [[7]] * 3 if truncates else rollout.final_obs is None
    # A return also has what came before the first turn.
    assert totals(experience.episodes) == [(1111111, 3), (2222222, 2), (3333333, 2)]
    assert [episode.outcome for episode in experience.episodes] == [-1, -1, 1]


def test_players_with_other_spaces_have_their_own_policy(train):
    _, by_policy = rollouts(train, 7, widths=(1, 2, 1))
    for policy, players in {"a": "ac", "b": "b"}.items():
        rollout = by_policy[policy]
        valid = rollout.valid[:, 0]
        found = list(zip(rollout.obs[:-1, 0, 0][valid], rollout.reward[valid, 0], strict=True))
        assert found == [step for player in players for step in naive_steps("abbcaca", player)]


def test_a_game_that_ends_before_the_first_turn_is_scored_and_not_learned_from(train):
    experience, by_policy = rollouts(train, 3, order="ab")
    assert by_policy["a"].valid[:, 0].tolist() == [True, True, False] and experience.steps == 2
    assert totals(experience.episodes) == [(11, 1), (22, 1), (33, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"steps": 10_000, "learning_rate": 0.01, "minibatch_size": 64}),
        ("dqn", {"steps": 5_000, "exploration_steps": 2_000, "n_step": 1, "learning_rate": 0.01}),
    ],
)
def test_self_play_finds_the_winning_moves(train, algorithm, settings):
    run = train(algorithm, Nim, **SMALL | settings)
    heaps = np.array([heap for heap in range(1, 12) if heap % 4])
    mask = np.arange(3) < heaps[:, None]
    assert run.agent.predict({"b": heaps}, {"b": mask})["b"].tolist() == (heaps % 4 - 1).tolist()
    assert run.summary["rating"] > 50
    [best] = run.dir.glob("checkpoints/best-*/checkpoint.json")
    assert '"best_by": "rating"' in best.read_text()
    against_random, against_perfect = (pa.evaluate(run.dir, 40, opponent=one) for one in (None, perfect_nim))
    assert against_random.win_rate > 0.85 > against_perfect.win_rate > 0.3
    assert against_perfect.success_rate == against_perfect.win_rate
    assert [len(returns) for returns in against_random.agent_returns.values()] == [20, 20]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("impala", {}), ("reinforce", {"rollout_steps": 2}), ("a2c", {"memory": "gru"}), ("a3c", {"actors": 1})],
)
@pytest.mark.usefixtures("inline_workers")
def test_every_kind_of_learner_is_rated_against_its_pool(train, algorithm, settings):
    run = train(algorithm, Nim, steps=1_000, **SMALL | settings)
    assert run.agent.pool.number > 1 and run.summary["rating"] != 0


class Holder:
    def __init__(self):
        self.weight = np.zeros(())

    def get_weights(self):
        return {"weight": self.weight}

    def set_weights(self, weights):
        self.weight = weights["weight"]


def test_the_rating_is_elos_and_the_pool_spans_the_run():
    learner, opponent = Holder(), Holder()
    pool = OpponentPool({"p": learner}, {"p": opponent}, 4, 0.5)
    pool.update([])
    rating, then = 0.0, {0: 0.0}
    for draw in range(1, 17):
        learner.weight = np.array(draw)
        outcomes = np.random.choice([1, 1, 0, -1], 50)
        for outcome in outcomes:
            own, other = 10 ** (rating / 400), 10 ** (then[int(opponent.weight)] / 400)
            rating += 8 * ({1: 1, 0: 0.5, -1: 0}[outcome] - own / (own + other))
        games = [Episode(0, 1, outcome=int(one), opponent=pool.number) for one in outcomes]
        unrated = [Episode(0, 1, outcome=-1, opponent=number) for number in (None, pool.number - 1)]
        pool.update(games + unrated)
        assert pool.rating == pytest.approx(rating)
        then[draw] = rating
    assert [int(array) for key, array in pool.get_state().items() if "weight" in key] == [0, 8, 16]


@pytest.mark.slow
def test_the_pool_and_the_rating_survive_a_resume(train):
    run = train("a2c", Nim, steps=2_000, **SMALL)
    again = pa.resume(run.dir, quiet=True)
    assert len(run.agent.pool._snapshots) > 2 and again.summary["rating"] == run.summary["rating"]
    assert same_weights(run.agent.pool.get_state(), again.agent.pool.get_state())
    assert same_weights(run.agent.actor_weights(), again.agent.actor_weights())


def test_the_earlier_policy_moves_in_its_share_of_games(train):
    agent = train("a2c", Nim, steps=300, pool_share=0.3, **SMALL).agent
    [earlier], rows = agent.pool.policies.values(), []
    act = earlier.alg.act
    earlier.alg.act = lambda obs, *rest, **mode: rows.append(1) or act(obs, *rest, **mode)
    with start_actors(agent, None, Environment(Nim), num_envs=64, rollout_steps=16) as actors:
        episodes = actors.next().episodes
    assert rows and np.mean([one.opponent is not None for one in episodes]) == pytest.approx(0.3, abs=0.08)


@pytest.mark.slow
def test_against_a_fixed_player_the_learner_keeps_its_side(train):
    run = train("a2c", Nim, steps=300, fixed_agents={"a": "games:perfect_nim"}, **SMALL)
    assert "rating" not in run.summary and "mean_return/a" not in run.summary
    assert run.summary["win_rate"] < 0.4
    assert len(pa.evaluate(run.dir, 4).agent_returns["b"]) == 4
    asked = []
    pa.evaluate(run.dir, 4, opponent=lambda heap: asked.append(heap) or 0)
    assert len(asked) >= 4
    by_kind = [pa.evaluate(run.dir, 8, opponent=one).outcomes for one in ("self", run.dir, run.agent)]
    assert by_kind[0] == by_kind[1] == by_kind[2]
    with pytest.raises(pa.InputError, match="no side for the opponent"):
        pa.evaluate(run.dir, opponent="random", fixed_agents={"a": "inactive"})


class NeverClearsTotals(Scheduled):
    def step(self, action):
        kept = dict(self._cumulative_rewards)
        super().step(action)
        if action is not None:
            self._cumulative_rewards = {name: kept[name] + self.rewards[name] for name in kept}


class PaysAgainAsPlayersLeave(Scheduled):
    """As OpenSpiel's games do through shimmy."""

    def _was_dead_step(self, action):
        kept = dict(self.rewards)
        super()._was_dead_step(action)
        self.rewards = {name: kept[name] for name in self.agents}
        self._accumulate_rewards()


class KeepsOnlyTotals(Scheduled):
    def step(self, action):
        super().step(action)
        self._clear_rewards()


class PaysThoseWhoLeft(Scheduled):
    """Player a leaves after its only move."""

    def move(self, agent, action):
        super().move(agent, action)
        self.rewards["a"] = 10.0 ** (self.moves - 1)
        if agent == "a":
            self.terminations["a"] = True
            self._deads_step_first()

    def _accumulate_rewards(self):
        for name in self.agents:
            self._cumulative_rewards[name] += self.rewards[name]


@pytest.mark.parametrize(
    "game", [NeverClearsTotals, PaysAgainAsPlayersLeave, KeepsOnlyTotals, PaysThoseWhoLeft]
)
def test_each_reward_of_a_game_counts_once(game):
    environment = Environment(game, env_kwargs={"order": "abc"})
    others = SimpleNamespace(begin=lambda _: None, act=lambda *_: np.zeros(1, int))
    envs = TurnBasedVector(environment, environment.make, [0], {"a": "a"}, others)
    envs.reset_all()
    assert envs.step_all({"a": np.zeros(1, int)})["a"].reward == 111
    assert game is PaysThoseWhoLeft or envs.ended[0].returns == {"a": 111, "b": 222, "c": 333}


def test_a_game_whose_rewards_disagree_and_a_script_that_cheats_are_refused(train):
    class Disagrees(Scheduled):
        def step(self, action):
            super().step(action)
            self._cumulative_rewards["b"] += 0.5

    with pytest.raises(pa.InputError, match="do not add up"):
        train("a2c", Disagrees, steps=4, num_envs=1, rollout_steps=4)
    agent = train("a2c", "classic/tictactoe_v3", steps=4, num_envs=1, rollout_steps=4).agent
    with pytest.raises(pa.InputError, match="its mask forbids"):
        pa.evaluate(agent, 2, opponent=lambda obs: 0)


def test_a_pool_may_begin_at_a_resume(train):
    run = train("a2c", Nim, steps=4, num_envs=1, rollout_steps=4, opponent_pool=0)
    assert pa.resume(run.dir, 12, opponent_pool=2, quiet=True).agent.pool.number == 1


@pytest.mark.slow
def test_eval_and_video_pit_a_run_against_another(train, tmp_path, capsys):
    def script(heap):
        return 0

    one = train("a2c", Nim, steps=256, eval_every=128, eval_opponent=script, **SMALL)
    assert "eval_win_rate" in json.loads((one.dir / "metrics.jsonl").read_text().splitlines()[-1])
    with pytest.raises(pa.InputError, match="eval_opponent cannot be imported"):
        pa.evaluate(one.dir)
    other = train("dqn", Nim, steps=64, **SMALL)

    def moves(agent):
        return lambda heap, action_mask: agent.predict({"a": [heap]}, {"a": [action_mask]})["a"][0]

    assert main(["eval", str(one.dir), "--opponent", str(other.dir), "--episodes", "12", "--json"]) == 0
    outcomes = json.loads(capsys.readouterr().out)["outcomes"]
    assert outcomes == pa.evaluate(one.agent, 12, opponent=moves(other.agent)).outcomes

    assert main(["video", str(other.dir), "--out", str(tmp_path / "game.gif"), "--opponent", "self"]) == 0
    with Image.open(tmp_path / "game.gif") as gif:
        heaps = [np.array(frame.convert("L"))[0, 0] // 20 for frame in ImageSequence.Iterator(gif)]
    assert heaps[-1] == 0 and set(np.diff(np.array(heaps, int))) <= {-1, -2, -3}


def test_a_classic_game_trains_by_its_id(train, warned):
    run = train("ppo", "classic/tictactoe_v3", steps=64, num_envs=8, rollout_steps=8)
    # A forbidden move would lose at once, and leave the other player unpaid.
    result = pa.evaluate(run.dir, 10)
    assert min(result.lengths) >= 2 and result.returns == result.outcomes and not warned()


def test_bad_input_is_named(train):
    with pytest.raises(pa.TrainingError, match="_was_dead_step"):
        train("a2c", NeverLeaves, steps=100, **SMALL)
    with pytest.raises(pa.InputError, match="nowhere is not a run folder, nor random"):
        train("a2c", Nim, eval_opponent="nowhere")
    with pytest.raises(pa.InputError, match="opponent is for turn-based games"):
        pa.evaluate(train("a2c", "CartPole-v1", steps=1).agent, opponent="random")
