"""The keys of a Dict observation that an agent gets."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toys import Strict

import parl_agents as pa
from parl_agents import _spaces
from parl_agents.envs import Environment

VECTOR = spaces.Box(0, 1, (2,))
NESTED = spaces.Dict(
    a=VECTOR, b=spaces.Dict(c=VECTOR, words=spaces.Text(4)), action_mask=spaces.Box(1, 1, (2,), np.int8)
)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_minigrid_trains_by_its_id_without_the_mission(train, algorithm):
    with pytest.warns(UserWarning, match="obs/mission is a MissionSpace"):
        run = train(algorithm, "MiniGrid-Empty-5x5-v0", encoder="grid", steps=16, num_envs=2, rollout_steps=8)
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
        (NESTED, [], "no key.*is in observation_keys"),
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
