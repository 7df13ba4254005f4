"""Memory from a replay buffer: what losses get against what acting saw, and a task that needs a memory."""

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn
from test_replay import Images
from toys import Counter, same_weights

import parl_agents as pa
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import DQN
from parl_agents.backend.tensors import to_tensor
from parl_agents.tools.export import export

COLLECT = {"learning_starts": 100, "buffer_size": 100, "num_envs": 2, "rollout_steps": 3, "gamma": 0.5}
COLLECT |= {"compile": False}


class Summing(pa.Model):
    """Its memory is the sum of the episode's observations, each plus 1."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.head = nn.Linear(1, 2)

    def initial_state(self, batch):
        return {"sum": paddle.zeros([batch, 1])}

    def recall(self, obs, first, state):
        sums = [state["sum"]]
        for seen, opens in zip(obs, first, strict=True):
            sums.append(sums[-1] * (1 - opens.astype("float32").unsqueeze(1)) + seen + 1)
        return paddle.stack(sums[1:]), {"sum": sums[-1]}

    def forward(self, features):
        return self.head(features)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("length", "terminates"), [(5, True), (5, False), (40, False)])
def test_losses_get_the_memory_that_acting_had(train, length, terminates, prioritized):
    settings = COLLECT | {"sequence_length": 4, "burn_in": 2, "n_step": 2, "minibatch_size": 2000}
    env = lambda: Counter(length, terminates, not terminates)  # noqa: E731
    agent = train(
        "dqn", env, model=Summing, steps=180, updates_per_step=0.02, prioritized=prioritized, **settings
    ).agent
    rows, drawn = agent.buffer.sample()
    batch, t = agent.alg.recalled(drawn.map(to_tensor)), agent.buffer.storage.observations(rows)[:, 0]
    np.testing.assert_array_equal(batch.obs.numpy()[:, 0], (t + 1) * (t + 2) / 2)
    steps = np.where(batch.reward.numpy() > 1, 2, 1)
    goes_on, later = batch.discount.numpy() > 0, t + steps
    np.testing.assert_array_equal(
        batch.next_obs.numpy()[goes_on, 0], ((later + 1) * (later + 2) / 2)[goes_on]
    )
    np.testing.assert_array_equal(goes_on, (later < length) | (not terminates))
    if length == 5 and not prioritized:  # Steps at an episode's start or end are no rarer than others.
        np.testing.assert_allclose(np.bincount(t.astype(int)) / len(t), 0.2, atol=0.05)


@pytest.mark.parametrize("burn_in", [0, 3])
def test_no_gradient_flows_through_the_burn_in(train, burn_in):
    settings = COLLECT | {"sequence_length": 4, "burn_in": burn_in, "steps": 60}
    agent = train("dqn", lambda: Counter(99), model=Summing, **settings).agent
    batch = agent.buffer.sample()[1].map(to_tensor)
    batch.obs.stop_gradient = False
    [gradient] = paddle.grad(agent.alg.recalled(batch).obs.sum(), batch.obs)
    assert gradient.numpy().any((1, 2)).nonzero()[0].tolist() == list(range(burn_in, burn_in + 4))


def test_no_sequence_runs_across_lost_steps_or_takes_a_frame_for_an_observation(train):
    settings = COLLECT | {"sequence_length": 4, "burn_in": 2, "steps": 6, "memory": "gru", "memory_size": 2}
    seen = []

    class Losing(ReplayAgent):
        def _learn_from(self, experience):
            seen.append(experience)
            return super()._learn_from(experience) if len(seen) % 2 else {}

    class Lossy(DQN):
        agent_class = Losing

    obs = train(Lossy, lambda: Counter(99), **settings | {"steps": 30}).agent.buffer.sample()[1].obs[..., 0]
    assert set(np.diff(obs, axis=0).ravel()) == {0, 1} and obs.max() == 15
    batch = train("dqn", Images, frame_stack=2, **settings | {"steps": 90}).agent.buffer.sample()[1]
    goes_on = ~batch.first[1:] & (batch.obs[1:] != batch.obs[:-1]).any((2, 3, 4))
    np.testing.assert_array_equal(batch.obs[1:, :, :3][goes_on], batch.obs[:-1, :, 3:][goes_on])


class Cue(gymnasium.Env):
    """Shows a sign, and pays for giving it back two steps later."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), t=spaces.Discrete(4))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = self.np_random.choice([-1, 1]), 0
        return {"cue": np.array([self.sign], np.float32), "t": 0}, {}

    def step(self, action):
        self.t += 1
        reward = float(self.sign * (action[0] if np.ndim(action) else 2 * action - 1)) * (self.t == 3)
        return {"cue": np.zeros(1, np.float32), "t": self.t}, reward, self.t == 3, False, {}


SMALL = {"hidden_sizes": [16], "minibatch_size": 32, "learning_starts": 100, "learning_rate": 0.01}
SHORT = {"memory_size": 8, "sequence_length": 4, "burn_in": 1, "n_step": 1, "updates_per_step": 0.25}


@pytest.mark.parametrize(("algorithm", "memory"), [("dqn", "lstm"), ("sac", "gru"), ("td3", "transformer")])
@pytest.mark.slow
def test_a_cue_is_remembered(train, algorithm, memory):
    kind = {"continuous": algorithm != "dqn"}
    run = train(
        algorithm,
        Cue,
        env_kwargs=kind,
        memory=memory,
        steps=640,
        num_envs=8,
        rollout_steps=4,
        **SMALL,
        **SHORT,
    )
    assert pa.evaluate(run.dir, 20).mean_return > 0.7


@pytest.mark.parametrize(("length", "compiles"), [(2, True), (64, False)])
@pytest.mark.slow
def test_long_sequences_are_not_recorded(train, fast_paths, length, compiles):
    settings = {
        "sequence_length": length,
        "burn_in": 1,
        "n_step": 1,
        "minibatch_size": 64,
        "learning_starts": 100,
    }
    run = train(
        "dqn", "CartPole-v1", memory="gru", hidden_sizes=[4], memory_size=2, num_envs=1, steps=128, **settings
    )
    of_acting = 128 + 2  # One for each step, and two recordings: before and after the target network is made.
    assert run.agent.alg.updates and (fast_paths["graphs"] > of_acting) == compiles


def test_without_a_memory_it_is_not(train):
    assert (
        pa.evaluate(
            train("dqn", Cue, steps=640, num_envs=8, rollout_steps=4, updates_per_step=0.25, **SMALL).dir, 40
        ).mean_return
        < 0.4
    )


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one_and_exports(train, tmp_path):
    settings = SMALL | SHORT | {"memory": "gru", "compile": False, "learning_rate_schedule": "constant"}
    settings["correlated_noise"] = 0  # It falls over the run's steps, which differ here.
    settings |= {"env_kwargs": {"continuous": True}, "critic_only": ["t"], "num_envs": 1, "buffer_size": 110}
    whole, half = (train("td3", Cue, steps=steps, **settings) for steps in (128, 112))
    assert same_weights(pa.resume(half.dir, 128, quiet=True).agent.get_weights(), whole.agent.get_weights())
    export(str(whole.dir), str(tmp_path / "policy.json"), False, None)
    assert "next_state/hidden" in (tmp_path / "policy.json.about.json").read_text()
