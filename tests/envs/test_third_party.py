"""Tasks as others publish them, and the metrics in an episode's last info."""

import contextlib
import sys
from unittest import mock

import gymnasium
import numpy as np
import paddle
import pettingzoo
import pytest
from gymnasium import spaces
from toys import Counter, Strict

import parl_agents as pa
from parl_agents import _spaces
from parl_agents.envs import Environment
from parl_agents.envs.vector import Metrics
from parl_agents.models.encoders import Encoder
from parl_agents.settings.models import NetworkSettings
from parl_agents.training.planning import plan

VECTOR, BOARD = spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (6, 7, 2), np.int8)
NESTED = spaces.Dict(
    a=VECTOR, b=spaces.Dict(c=VECTOR, words=spaces.Text(4)), action_mask=spaces.Box(1, 1, (2,), np.int8)
)


class Relay(gymnasium.Env):
    """Two agents in lists. Agent k is paid k + 1 a step, and ends after k + 2 steps."""

    observation_space = spaces.Tuple([spaces.Discrete(9)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return (0, 0), {"action_mask": [np.array([1, 0]), np.array([1, 1])]}

    def step(self, action):
        assert action[0] == 0
        self.t += 1
        info = {"action_mask": [np.array([1, 0]), np.array([1, 1])], "t": self.t, "own": [10, 20]}
        return (self.t, self.t), [1.0 * (self.t <= 2), 2.0], [self.t >= 2, self.t >= 3], False, info

    def greet(self, name):
        return f"hello {name}"


def test_metrics_are_numbers_by_their_paths():
    read = Metrics(["a/b", "c/d", "n"])
    info = {"a": {"b": np.float32(2)}, "c/d": np.array([3]), "n": True, "is_success": np.False_, "x": "y"}
    assert read(info) == {"a/b": 2, "c/d": 3, "n": 1, "is_success": 0}
    with pytest.warns(UserWarning, match="names 'n'.*has: a/b, c/d, n"):
        assert read({"a": {"b": 1}, "c/d": 1, "n": np.nan}, {"a": {"b": 3}}) == {"a/b": 2, "c/d": 1}
    with pytest.warns(UserWarning, match="no success rate"):
        assert Metrics()({"is_success": "yes"}) == {}


@pytest.mark.parametrize("value", ["3", [1, 2], {"inner": 1}, object()])
def test_a_metric_that_is_no_number_is_named(value):
    with pytest.raises(pa.InputError, match="log_info names 'cost'"):
        Metrics(["cost"])({"cost": value})


def test_atari_s_metrics_are_of_the_game_that_ended():
    limit = {"max_num_frames_per_episode": 60}
    environment = Environment("ALE/Pong-v5", env_kwargs=limit, log_info=["episode_frame_number"])
    with contextlib.closing(environment.make_vector([0])) as envs:
        envs.reset()
        ends = [step.info[0] for _ in range(16) if (step := envs.step(np.zeros(1, int))).over[0]]
    assert ends[0] == {"episode_frame_number": 60}


def test_lists_by_agent_become_a_team():
    environment = Environment(Relay, log_info=["t", "own"], wrappers=["gymnasium.wrappers:OrderEnforcing"])
    assert environment.agents == environment.masked_agents == ["agent_0", "agent_1"]
    envs = environment.make_vector([0])
    assert envs.reset_all()["agent_0"].action_mask.tolist() == [[True, False]]
    steps = [envs.step_all(dict.fromkeys(environment.agents, np.zeros(1, int))) for _ in range(3)]
    assert [[step[name].reward[0] for step in steps] for name in environment.agents] == [[1, 1, 0], [2, 2, 2]]
    assert [step["agent_1"].info for step in steps] == [{}, {}, {0: {"t": 2.5, "own": 15}}]
    assert envs.call("greet", "you") == ["hello you"]
    assert not Environment(lambda: Strict(Relay.observation_space, Relay.action_space)).agents


def test_level_based_foraging_trains_by_its_id(train):
    run = train("ppo", "Foraging-5x5-2p-1f-v3", steps=64, num_envs=2, rollout_steps=16)
    assert pa.evaluate(run.dir, 1).agent_returns.keys() == {"agent_0", "agent_1"}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_minigrid_trains_by_its_id_without_the_mission(train, algorithm):
    with pytest.warns(UserWarning, match="obs/mission is a MissionSpace"):
        run = train(
            algorithm, "MiniGrid-Empty-5x5-v0", encoder="grid", steps=64, num_envs=2, rollout_steps=16
        )
        assert pa.make_env(run.dir).reset(seed=0)[0].keys() == {"image", "direction"}
    assert any("convolutions" in name for name in run.agent.get_weights())


@pytest.mark.parametrize(
    ("keys", "kept"),
    [(["a"], {"/a", "/action_mask"}), (["b/c"], {"/b/c", "/action_mask"})],
)
@pytest.mark.parametrize("is_vector", [False, True])
def test_observation_keys_choose_and_the_mask_stays(keys, kept, is_vector, recwarn):
    env = Strict(NESTED, spaces.Discrete(2))
    environment = Environment(
        gymnasium.vector.SyncVectorEnv([lambda: env]) if is_vector else env, observation_keys=keys
    )
    obs = environment.make_vector([0]).reset().obs
    assert _spaces.layout(environment.observation_space).keys() == kept
    assert obs.keys() == {path.split("/")[1] for path in kept} and not recwarn


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        (NESTED, ["aa"], "observation_keys: 'aa'. Did you mean 'a'"),
        (NESTED, ["a", "b/words"], "b/words space is a Text"),
        (NESTED, [], "no part.*is in observation_keys"),
        (VECTOR, ["a"], "is for a Dict"),
        (spaces.Dict(words=spaces.Text(4)), None, "observation/words space is a Text"),
    ],
)
@pytest.mark.filterwarnings("ignore:obs/words")
def test_bad_observation_keys_are_named(space, keys, message):
    with pytest.raises(pa.InputError, match=message):
        Environment(lambda: Strict(space, spaces.Discrete(2)), observation_keys=keys)


def test_a_mission_that_changes_is_refused_before_training(train, tmp_path):
    with pytest.warns(UserWarning), pytest.raises(pa.InputError, match="obs/mission is text that changes"):
        train("ppo", "MiniGrid-GoToDoor-5x5-v0", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("wrapper", ["OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"])
def test_an_aec_wrapper_goes_around_a_game_whose_players_act_at_once(wrapper):
    environment = Environment("classic/rps_v2", wrappers=[f"pettingzoo.utils:{wrapper}"])
    envs = environment.make_vector([0])
    envs.reset_all()
    steps = envs.step_all({"player_0": np.array([0]), "player_1": np.array([1])})
    assert [step.reward[0] for step in steps.values()] == [-1, 1]


def test_a_robotics_package_that_does_not_fit_mujoco_is_named(monkeypatch, tmp_path):
    (tmp_path / "gymnasium_robotics.py").write_text(
        "import gymnasium\ndef make():\n    assert False\n"
        "gymnasium.register('FrankaKitchen-v1', 'gymnasium_robotics:make')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules), mock.patch.dict(gymnasium.registry):
        sys.modules.pop("gymnasium_robotics", None)
        with pytest.raises(pa.InputError, match="does not fit this MuJoCo"):
            Environment("FrankaKitchen-v1")


def test_a_turn_based_game_is_found_by_id_or_as_an_instance():
    for env in ("classic/tictactoe-v3", "tictactoe_v3", pettingzoo.make("aec", "classic/tictactoe-v3")):
        environment = Environment(env)
        assert environment.is_turn_based and environment.agents == ["player_1", "player_2"]
        assert environment.kinds[-5:] == ["grid", "multi-agent", "turn-based", "board", "tictactoe"]
    with pytest.raises(pa.InputError, match=r"central_critic.*turn-based"):
        Environment("tictactoe_v3", central_critic=True)


@pytest.mark.parametrize(
    ("shape", "read_as"),
    [
        ((7, 7, 3), (3, 7, 7)),
        ((10, 10, 10), (10, 10, 10)),
        ((8, 8, 111), (111, 8, 8)),
        ((6, 7, 2), (2, 6, 7)),
        ((2, 6, 7), (2, 6, 7)),
        ((9, 5, 5), (9, 5, 5)),
        ((3, 3), (1, 3, 3)),
    ],
)
def test_a_grid_is_read_in_either_channel_order(shape, read_as):
    space = spaces.Dict(grid=spaces.Box(0, 1, shape, np.int8), history=spaces.Box(0, 1, (4, 5)))
    encoder = Encoder(space, NetworkSettings(encoder="grid"))
    assert _spaces.grid_shape(space["grid"]) == read_as and encoder.vectors == [space["history"]]
    assert encoder({key: paddle.ones([2, *part.shape]) for key, part in space.items()}).shape == [2, 128 + 64]


def test_the_kind_grid_needs_one_that_the_actor_sees():
    def kinds(space, **settings):
        return plan("ppo", lambda: Strict(space, spaces.Discrete(2)), None, settings)[1].kinds

    both = spaces.Dict(board=BOARD, hand=VECTOR)
    assert "grid" in kinds(both) and "grid" not in kinds(both, critic_only=["board"])
    assert "grid" not in kinds(spaces.Box(0, 1, (4, 17))) + kinds(spaces.Box(0, 255, (16, 16, 3), np.uint8))
    with pytest.raises(pa.InputError, match="encoder=grid is for"):
        Encoder(Counter.observation_space, NetworkSettings(encoder="grid"))
