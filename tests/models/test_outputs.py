"""Models that a user wrote: what they may return, and what is said about the rest."""

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from paddle import nn
from toys import ALGORITHMS, CountingMemory, Strict, Target, same_weights

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C, IMPALA, PPO, REINFORCE
from parl_agents.models import ActorCritic, ClassicA3CModel, DefaultModel
from parl_agents.models.distributions import Categorical, Gaussian

OBS = Box(-1, 1, (4,))
TINY = {"steps": 40, "num_envs": 2, "rollout_steps": 10}


class Trunk(pa.Model):
    def __init__(self, observation_space, action_space, outputs=None, values=1):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(observation_space.shape[0], 8), nn.Tanh())
        self.actor = nn.Linear(8, outputs or getattr(action_space, "n", None) or action_space.shape[0])
        self.critic = nn.Linear(8, values)

    def policy(self, obs):
        return self.actor(self.trunk(obs))

    def value(self, obs):
        return self.critic(self.trunk(obs))


def two_layers(observation_space, action_space):
    return nn.Linear(4, 2), nn.Linear(4, 1)


def agent_with(policy, action_space, **attributes):
    model = Trunk(OBS, Discrete(2))
    vars(model).update(attributes, policy=policy)
    return PolicyAgent(A2C(model), OBS, action_space)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_bare_mean_gets_a_scale_that_is_learned_and_saved(train, algorithm):
    run = train(algorithm, "Pendulum-v1", model=Trunk, **TINY)
    weights = pa.load(run.dir).get_weights()
    assert same_weights(weights, run.agent.get_weights())
    assert 0 < abs(weights["log_scale_of_action"][0] - np.float32(np.log(2) - 0.5)) < 0.1


def test_what_cannot_be_imported_trains_and_is_asked_for_again(train):
    env, model = lambda: Strict(OBS, Discrete(3)), lambda *spaces: Trunk(*spaces)
    run = train("ppo", env, model=model, **TINY)
    with pytest.raises(pa.InputError, match="model="):
        pa.load(run.dir)
    with pytest.raises(pa.InputError, match="env="):
        pa.evaluate(run.dir, model=model)
    assert pa.evaluate(run.dir, episodes=2, env=env, model=model).lengths == [5, 5]
    with pytest.raises(pa.InputError, match="action_space"):
        pa.evaluate(run.dir, env=lambda: Strict(OBS, Discrete(4)), model=model)


def test_actor_and_critic_have_weights_of_their_own(train):
    model = pa.load(train("a2c", "CartPole-v1", model=two_layers, **TINY).dir).alg.model
    other = ActorCritic(*two_layers(None, None))
    other.set_weights(model.get_weights("critic"), "critic")
    assert same_weights(other.get_weights("critic"), model.get_weights("critic"))
    assert not same_weights(other.get_weights("actor"), model.get_weights("actor"))


def test_act_gives_values_and_parameters_unless_greedy():
    model, obs = Trunk(OBS, Discrete(3)), np.random.randn(5, 4)
    agent, tensor = PolicyAgent(PPO(model), OBS, Discrete(3)), paddle.to_tensor(obs, "float32")
    info = agent.act(obs).info
    np.testing.assert_allclose(info["value"], model.value(tensor).numpy()[:, 0])
    np.testing.assert_allclose(info["dist_params"]["logits"], model.policy(tensor).numpy())
    assert agent.act(obs, greedy=True).info == {}
    with pytest.raises(pa.InputError, match=r"\('batch', 4\); got \(4,\)"):
        agent.predict(obs[0])


def test_a_policy_may_give_probabilities_a_mean_and_scale_or_a_nest():
    def constant(*values):
        return lambda obs: paddle.to_tensor([values]).tile([len(obs), 1])

    obs = np.zeros((1, 4))
    step = agent_with(constant(0.25, 0.75), Discrete(2), policy_output="probabilities").act(obs)
    assert np.exp(step.info["log_prob"]) == pytest.approx([0.25, 0.75][step.action[0]])
    step = agent_with(lambda obs: (constant(0.5)(obs), paddle.to_tensor([0.1])), Box(-1, 1)).act(obs)
    assert step.info["dist_params"] == {"loc": 0.5, "scale": np.float32(0.1)}
    space = Dict(a=Discrete(2), b=Box(-1, 1))
    agent = agent_with(lambda obs: {"a": constant(0.0, 1.0)(obs), "b": constant(7.0)(obs)}, space)
    assert agent.predict(obs) == {"a": 1, "b": 1.0}


def test_a_bare_tensor_from_unroll_is_the_action():
    class Fixed(pa.Model):
        def unroll(self, obs, first, state):
            return obs[..., :2], obs[..., 0], state

    agent = PolicyAgent(A2C(Fixed()), OBS, Box(-1, 1, (2,)))
    assert agent.act([[0.5, -0.25, 0, 0]]).action.tolist() == [[0.5, -0.25]]


def test_state_passes_from_step_to_step_and_resets_at_first():
    agent, obs = PolicyAgent(A2C(CountingMemory()), OBS, Discrete(2)), np.zeros((2, 4))
    step = agent.act(obs, agent.act(obs).state)
    assert agent.act(obs, step.state, first=[False, True]).info["value"].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda *spaces: Trunk(*spaces, outputs=5), r"policy has shape \[3, 5\].*needs \[3, 2\]"),
        (lambda *spaces: Trunk(*spaces, values=2), r"values in shape \[3\]; got \[3, 2\]"),
        (lambda *_: nn.Linear(4, 2), r"needs policy\(obs\)"),
        (lambda: None, "must take"),
        (lambda *_: "model", "must be a pa.Model"),
        (Trunk(OBS, Discrete(2)), "must be a factory"),
    ],
)
def test_a_wrong_model_is_named_before_there_is_a_run(train, tmp_path, model, message):
    with pytest.raises(pa.InputError, match=message):
        train("ppo", "CartPole-v1", model=model)
    assert not list(tmp_path.iterdir())


def test_a_distribution_of_the_wrong_size_is_named():
    with pytest.raises(pa.InputError, match=r"logits have shape \[1, 3, 4\]"):
        agent_with(Categorical, Discrete(2))
    with pytest.raises(pa.InputError, match=r"actions have shape.*\[1, 3, 4\].*\[1, 3, 2\]"):
        agent_with(lambda obs: Gaussian(obs, paddle.ones([4])), Box(-1, 1, (2,)))


@pytest.mark.parametrize("algorithm", [A2C, IMPALA, PPO, REINFORCE])
def test_an_agent_learns_from_a_batch_that_the_user_collected(algorithm):
    space, obs = Discrete(3, start=5), np.ones((32, 4))
    settings = {"learning_rate": 0.01} | ({"epochs": 2} if algorithm is PPO else {})
    agent = PolicyAgent(algorithm(DefaultModel(OBS, space), **settings), OBS, space)
    for _ in range(30):
        actions = agent.act(obs).action
        agent.learn(obs, actions, advantages=(actions == 7) - 0.3, target_values=np.full(32, 2.0))
    assert agent.predict(obs[:1]) == [7]
    assert agent.act(obs[:1]).info["value"] == pytest.approx([2], abs=0.5)


def test_the_classic_a3c_model():
    model = ClassicA3CModel(OBS, Target.action_space)
    assert [array.shape for array in model.get_weights("critic").values()][::2] == [
        (4, 512),
        (512, 256),
        (256, 1),
    ]
    last = model.actor.network[-1]
    last.bias.set_value(paddle.to_tensor([-99.0, 99.0, 0.0, -99.0]))
    policy = model.policy(paddle.zeros([1, 4]))
    assert policy.loc[0].tolist() == [0, 10]
    assert policy.scale[0].tolist() == pytest.approx([np.log(2) + 1e-5, 1e-5])
