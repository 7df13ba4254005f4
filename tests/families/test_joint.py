"""QMIX and MADDPG: the joint view, their equations, and games that need them."""

import json

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn
from pettingzoo import ParallelEnv
from teams import Shifts
from test_replay_files import contents, reopened
from toys import same_weights

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents.backend.tensors import to_tensor
from parl_agents.families import memory_check
from parl_agents.tools.export import export
from parl_agents.training.planning import plan

SMALL = {
    "learning_starts": 100,
    "hidden_sizes": [16],
    "minibatch_size": 32,
    "num_envs": 2,
    "rollout_steps": 8,
}
RAW = {"scale_rewards": False, "normalize_observations": False, "gamma": 0.5, "n_step": 1}


def drawn(agent):
    return agent._preprocessed(agent.buffer.sample()[1])


@pytest.mark.parametrize("settings", [{}, {"central_critic": False, "policies": "separate"}, {"actors": 1}])
@pytest.mark.usefixtures("inline_workers")
def test_a_step_is_the_teams_whoever_comes_and_goes(train, settings):
    settings = SMALL | RAW | {"steps": 48, "rollout_steps": 3, "minibatch_size": 200} | settings
    batch = drawn(train("qmix", Shifts, **settings).agent)
    now, later = batch.obs["central"], batch.next_obs["central"]
    there = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0]])
    if settings.get("central_critic", True):
        t = (now["state"][:, 0] / 10).astype(int)
        np.testing.assert_array_equal(later["state"], now["state"] + 10)  # Also at the time limit.
    else:
        t = np.hstack(now["state"]).max(1).astype(int)
        np.testing.assert_array_equal(np.hstack(later["state"]), there[t + 1] * (t[:, None] + 1))
    assert set(t) == {0, 1, 2, 3, 4} and (batch.discount == 0.5).all()
    np.testing.assert_array_equal([now["present"], batch.reward, later["present"]], there[[t, t, t + 1]])


class Crowd(Shifts):
    """Forty agents of 32 numbers, and no state of its own."""

    state_space = state = None

    def __init__(self):
        self.possible_agents = [f"agent_{k}" for k in range(40)]

    def observation_space(self, agent):
        return spaces.Box(0, 99, (32,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.step({})[::4]

    def step(self, actions):
        obs = {agent: np.full(32, k, np.float32) for k, agent in enumerate(self.agents)}
        return obs, *(dict.fromkeys(self.agents, one) for one in (0.0, False, False, {}))


@pytest.mark.slow
@pytest.mark.parametrize(("fixed", "size"), [({}, 5538), ({"agent_0": "inactive"}, 10_520)])
def test_a_row_grows_with_the_agents_and_the_memory_check_knows_it(train, monkeypatch, fixed, size):
    settings = SMALL | RAW | {"steps": 2, "rollout_steps": 1, "fixed_agents": fixed}
    agent = train("qmix", Crowd, **settings).agent
    assert agent.buffer.storage.row_bytes == size
    assert (drawn(agent).next_obs["central"]["state"] == np.arange(40).repeat(32)).all()
    monkeypatch.setattr(memory_check, "available", lambda: 4e9)
    with pytest.raises(pa.InputError, match=f"buffer_size=1,000,000: {size / 1000:.1f} GB"):
        train("qmix", Crowd, buffer_size="1M", **settings)


def test_each_memory_begins_with_its_own_agent(train):
    agent = train("qmix", Shifts, steps=48, memory="gru", sequence_length=4, **SMALL | RAW).agent
    obs = agent.learner.recalled(drawn(agent).map(to_tensor)).obs
    [policy], t = agent.policies.values(), obs["central"]["state"].numpy()[:, 0] / 10
    state = policy.alg.initial_state(1)
    for step in (1, 2, 3, 4):
        seen = {"own": paddle.full([1, 1, 1], step, "float32")}
        features, state = policy.alg.model.recall(seen, paddle.to_tensor([[step == 1]]), state)
        late = obs["views"][1]["recalled"].numpy()[t == step]
        assert len(late) and np.allclose(late, features["recalled"].numpy()[0], atol=1e-5)


@pytest.mark.slow
def test_the_losses_are_those_of_the_papers(train):
    agent = train("qmix", Shifts, steps=160, double=False, updates_per_step=0.1, **SMALL | RAW).agent
    batch, model, target = drawn(agent).map(to_tensor), agent.learner.model, agent.learner.target
    now, later = batch.obs["central"], batch.next_obs["central"]
    each = np.stack(target(batch.next_obs), 1)

    def q_tot(joint_action):
        return target.central(to_tensor(each[:, range(4), joint_action]) * later["present"], later).numpy()

    y = batch.reward.numpy().mean(1) + 0.5 * np.max([q_tot(one) for one in np.ndindex(2, 2, 2, 2)], 0)
    taken = np.take_along_axis(np.stack(model(batch.obs), 1), np.stack(batch.action, 1)[..., None], 2)[..., 0]
    q = model.central(to_tensor(taken) * now["present"], now).numpy()
    assert agent.learner.loss(batch).loss.item() == pytest.approx(np.mean((q - y) ** 2) / 2, rel=1e-3)

    agent = train("qmix", Shifts, steps=160, updates_per_step=0.1, **SMALL | RAW).agent
    batch, model, target = drawn(agent).map(to_tensor), agent.learner.model, agent.learner.target
    later, picked = batch.next_obs["central"], np.stack(model(batch.next_obs), 1).argmax(2)[..., None]
    both = []
    for network in (model, target):
        values = np.take_along_axis(np.stack(network(batch.next_obs), 1), picked, 2)[..., 0]
        both.append(network.central(to_tensor(values) * later["present"], later).numpy())
    np.testing.assert_allclose(agent.learner.next_value(batch.next_obs), np.minimum(*both), atol=1e-5)

    class Steered(Shifts):
        def action_space(self, agent):
            return spaces.Box(0, 4, (1,))

    agent = train("maddpg", Steered, steps=48, output_penalty=0, **SMALL | RAW).agent
    batch, model, target = drawn(agent).map(to_tensor), agent.learner.model, agent.learner.target
    now, later, critic_loss, actor_loss = batch.obs["central"], batch.next_obs["central"], 0, 0
    assert 0.8 < np.abs(batch.action).max() <= 1

    def value(net, i, central, actions):
        actions = [a * central["present"][:, k : k + 1] for k, a in enumerate(actions)]
        return net.central.critics[i](central, *actions)[:, 0]

    for i in range(4):
        y = batch.reward[:, i] + 0.5 * value(target, i, later, [one.tanh() for one in target(batch.next_obs)])
        critic_loss += ((value(model, i, now, batch.action) - y) ** 2).mean() / 2
        own = [model(batch.obs)[i].tanh() if k == i else a for k, a in enumerate(batch.action)]
        actor_loss -= (value(model, i, now, own) * now["present"][:, i]).mean()
    assert agent.learner.critic_loss(batch).loss.item() == pytest.approx(critic_loss.item(), rel=1e-3)
    assert agent.learner.actor_loss(batch).loss.item() == pytest.approx(actor_loss.item(), rel=1e-3)


class TwoStep(ParallelEnv):
    """The game of the QMIX paper, with a third action that is forbidden."""

    metadata = {"name": "two_step"}  # noqa: RUF012
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), 0
        return self.each(0), self.each({"action_mask": np.array([1, 1, 0])})

    def step(self, actions):
        assert max(actions.values()) < 2
        if over := self.game > 0:
            reward, self.agents = 7 if self.game == 1 else (0, 1, 8)[sum(actions.values())], []
        else:
            reward, self.game = 0, 1 + actions["first"]
        return tuple(map(self.each, (self.game, reward, over, False, {"action_mask": np.array([1, 1, 0])})))

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "expected"), [("qmix", 8), ("vdn", 7)])
def test_only_a_mixing_network_solves_the_two_step_game(train, mixer, expected):
    settings = {
        "updates_per_step": 0.25,
        "learning_rate": 0.01,
        "target_update_every": 20,
        "final_epsilon": 1,
    }
    run = train("qmix", TwoStep, mixer=mixer, steps=1600, **SMALL | settings | {"minibatch_size": 64})
    assert pa.evaluate(run.dir, 1).mean_return == expected


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "sequence_length": 2, "burn_in": 0}])
@pytest.mark.parametrize("cut", [True, False])
def test_a_return_is_cut_before_the_step_at_which_an_agent_explored(train, cut, memory):
    settings = SMALL | RAW | {"n_step": 2, "minibatch_size": 400, "cut_returns": cut, "compile": False}
    agent = train("qmix", TwoStep, steps=96, **settings | memory).agent  # It has yet to learn.
    storage = agent.buffer.storage
    rows, batch = agent.buffer.sample()
    is_first = ~storage.get("terminated", rows)
    discount = getattr(batch, "transitions", batch).discount[is_first]
    if not cut:
        assert not discount.any()
        return
    second = storage.get("next", rows[is_first])
    explored = storage.get("explored", second)
    assert 0.5 < explored.mean() < 0.95
    np.testing.assert_array_equal(discount, 0.5 * explored)
    if not memory:
        obs = nests.map_leaves(to_tensor, agent._inputs(storage.observations(second)))
        greedy = np.stack(agent.learner.model(obs), 1)[..., :2].argmax(2)
        np.testing.assert_array_equal(explored, (storage.get("action", second) != greedy).any(1))


class Relay(ParallelEnv):
    """The speaker sees a sign, and both are paid if the mover then goes that way. Word 0 is forbidden."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("speaker", "mover")

    def observation_space(self, agent):
        sign = spaces.Box(-1, 1, (1,))
        return spaces.Dict(sign=sign, action_mask=spaces.MultiBinary(3)) if agent == "speaker" else sign

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker" else spaces.Box(10, 14, (1,))

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.sign, self.word = list(self.possible_agents), self.random.choice([-1, 1]), 0
        return self.observed(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert actions["speaker"] and 10 <= actions["mover"][0] <= 14
        over, self.word = self.word != 0, 2 * actions["speaker"] - 3
        self.agents = [] if over else self.agents
        results = over * self.sign * (actions["mover"][0] - 12) / 2, over, False, {}
        return self.observed(), *(dict.fromkeys(actions, one) for one in results)

    def observed(self):
        speaker = {"sign": np.float32([self.sign]), "action_mask": np.int8([0, 1, 1])}
        return {"speaker": speaker, "mover": np.float32([self.word])}


@pytest.mark.slow
def test_maddpg_agrees_on_a_language_with_both_kinds_of_action(train):
    settings = {"updates_per_step": 0.25, "learning_rate": 0.01, "critic_hidden_sizes": [32, 32], "tau": 0.1}
    run = train("maddpg", Relay, steps=2400, **SMALL | settings)
    assert pa.evaluate(run.dir, 20).mean_return > 0.8
    assert abs(pa.evaluate(run.dir, 40, fixed_agents={"speaker": "random"}).mean_return) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("qmix", TwoStep, {"memory": "gru", "sequence_length": 2, "prioritized": True}), ("maddpg", Relay, {})],
)
def test_a_run_resumes_with_all_that_it_had_and_exports_each_policy(
    train, tmp_path, algorithm, env, settings
):
    run = train(algorithm, env, steps=160, compile=False, **SMALL | settings)
    resumed = reopened(run.dir)
    assert same_weights(resumed.get_weights(), run.agent.get_weights())
    assert same_weights(resumed.get_state(), run.agent.get_state())
    np.testing.assert_equal(contents(resumed.buffer), contents(run.agent.buffer))
    assert pa.resume(run.dir, 192, quiet=True).agent.learner.updates == run.agent.learner.updates + 2
    export(str(run.dir), str(tmp_path / "policy.json"), False, next(iter(run.agent.policies)))
    inputs = json.loads((tmp_path / "policy.json.about.json").read_text())["inputs"]
    assert not any("all_observations" in name for name in inputs)


def test_a_users_model_gets_its_own_observation_beside_a_fixed_agent(train):
    def callback(update):
        update.agent.alg.learning_rate = 0.125

    settings = {
        "steps": 160,
        "learning_starts": 100,
        "fixed_agents": {"guest": "inactive"},
        "callback": callback,
    }
    agent = train("qmix", Shifts, model=lambda *_: nn.Linear(1, 2), **settings).agent
    assert agent.learner.learning_rate == 0.125 and len(nests.leaves(drawn(agent).action)) == 3


def test_a_state_without_its_space_is_named():
    class Spaceless(Shifts):
        state_space = None

    with pytest.warns(UserWarning, match=r"state\(\) but no state_space"):
        plan("qmix", Spaceless, None, {})


def test_what_they_cannot_do_is_refused_with_those_that_can(train):
    with pytest.raises(pa.InputError, match=r"several agents.*would work.*dqn"):
        train("qmix", "CartPole-v1")
    with pytest.raises(pa.InputError, match=r"one Discrete action.*would work.*maddpg"):
        train("qmix", Relay)
