"""What environments give at each step is copied and checked: it works, or is refused with its cure."""

import enum
import re
import traceback
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation
from toys import Counter, Strict

import parl_agents as pa
from parl_agents.actors.hosts import fit_mean_frame
from parl_agents.envs import Environment
from parl_agents.envs.vector import Metrics

SHORT = {"steps": 32, "num_envs": 2, "rollout_steps": 8, "compile": False}
REPLAY = SHORT | {"learning_starts": 16, "buffer_size": 100, "minibatch_size": 8}
FIELDS = ("obs", "reward", "terminated", "truncated", "info")


class Odd(Counter):
    """Some of what `step` returns is replaced. `opening` is the info of `reset`."""

    def __init__(self, space=None, actions=None, opening=(), **replaced):
        super().__init__(5)
        self.observation_space = self.observation_space if space is None else space
        self.action_space = self.action_space if actions is None else actions
        self.opening, self.replaced = {} if opening == () else opening, replaced

    def reset(self, **arguments):
        return self.replaced.get("obs", super().reset(**arguments)[0]), self.opening

    def step(self, action):
        self.end = 5
        return tuple((dict(zip(FIELDS, super().step(action), strict=True)) | self.replaced).values())


class Alternating(Counter):
    """Allows one of four actions, another at each step, and writes its mask into an array of the class."""

    action_space, mask = spaces.Discrete(4), np.zeros(4, bool)

    def __init__(self):
        super().__init__(None, terminated=False, truncated=True)

    def action_masks(self):
        self.mask[:] = np.arange(4) == self.obs[0] % 4
        return self.mask

    def step(self, action):
        assert action == self.obs[0] % 4
        return super().step(action)


def play(env, steps=6, **settings):
    """The steps of two parallel environments, and the warnings on the way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        environment = Environment(env, **settings)
        envs = environment.make_vector([0, 1])
        actions = dict.fromkeys(envs.reset_all(), np.zeros(2, int))
        played = [envs.step_all(actions) for _ in range(steps)]
    return [step.get("", step) for step in played], [str(one.message) for one in caught]


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "dqn"])
def test_an_action_masks_method_is_obeyed_through_wrappers(train, algorithm):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(Alternating())

    run = train(algorithm, make, **REPLAY if algorithm == "dqn" else SHORT)
    assert Environment(make).masked_agents == [""]
    assert min(pa.evaluate(run.dir, episodes=3, env=make).lengths) >= 2


@pytest.mark.parametrize("key", ["action_mask", "action_masks"])
def test_masks_from_the_method_and_from_info_both_hold(key):
    class Both(Odd):
        def action_masks(self):
            return [True, True, False]

    info = {key: (0, 1, 1)}
    steps, said = play(lambda: Both(actions=spaces.Discrete(3), opening=info, info=info))
    assert steps[0].observed.action_mask.tolist() == [[False, True, False]] * 2 and not said


def test_a_mask_may_be_a_list_with_a_row_for_each_choice():
    info = {"action_mask": [np.array([0, 1]), [1, 0, 1]]}
    steps, said = play(lambda: Odd(actions=spaces.MultiDiscrete([2, 3]), opening=info, info=info))
    assert steps[0].observed.action_mask[0].tolist() == [0, 1, 1, 0, 1] and not said


def test_a_mask_of_zeros_is_fine_once_the_episode_has_ended():
    opening, info = {"action_mask": np.ones(2)}, {"action_mask": np.zeros(2)}
    for ending in ("terminated", "truncated"):
        assert not play(lambda ending=ending: Odd(opening=opening, info=info, **{ending: True}))[1]


class NeedsPlayer(Counter):
    def action_masks(self, player):
        return [True, False]


class Centred(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Counter())
        self.mean, self.count = 0.0, 0


def masked(mask, **arguments):
    return lambda: Odd(opening={"action_mask": np.ones(len(mask))}, info={"action_mask": mask}, **arguments)


def observing(space, obs):
    return lambda: Odd(space, obs=obs)


BYTES, MASK = spaces.Box(0, 255, (2,), np.uint8), spaces.MultiBinary(2)
GROWING = spaces.Dict(a=BYTES, items=spaces.Sequence(BYTES))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (masked([0, 0]), "all zeros"),
        (masked([1, 1, 0, 0], actions=spaces.MultiDiscrete([2, 2])), "all zeros"),
        (observing(spaces.Dict(action_mask=MASK), {"action_mask": [0, 0]}), "all zeros"),
        (masked(np.array([0, -1e9])), "entry -1e+09"),
        (observing(spaces.Dict(action_mask=spaces.Box(-9, 1, (2,))), {"action_mask": [0, -9]}), "entry -9"),
        (masked(np.array([1, np.nan])), "entry nan"),
        (lambda: Odd(opening={"action_mask": [1, 0]}), "missing at some steps"),
        (
            lambda: Odd(actions=spaces.Dict(arm=spaces.Discrete(2)), opening={"action_mask": {"am": [0, 1]}}),
            "key 'am', which the action space lacks",
        ),
        (
            lambda: FlattenObservation(Strict(spaces.Dict(action_mask=MASK), spaces.Discrete(2))),
            "not used as",
        ),
        (observing(spaces.Dict(action_masks=MASK), {"action_masks": [0, 1]}), "obs/action_masks is not used"),
        (NeedsPlayer, "action_masks() cannot be used"),
        (observing(spaces.Dict(camera=BYTES), {"camera": np.array([0.2, 0.7])}), "obs/camera"),
        (observing(BYTES, [300, 1]), "uint8"),
        (observing(spaces.Discrete(3), 1.5), "fractions"),
        (observing(spaces.MultiDiscrete([2, 3], start=[1, 1]), [1, 0]), "not in MultiDiscrete"),
        (observing(spaces.Dict(a=BYTES), {"a": [1, 2], "action_mask": [0, 1]}), "obs/action_mask"),
        (observing(spaces.Dict(a=BYTES), {"a": [1, 2], "b": 3}), "name the keys to use in observation_keys"),
        (lambda: Strict(GROWING, spaces.Discrete(2)), "obs/items is a Sequence"),
        (lambda: Strict(spaces.Dict(a=BYTES, b=spaces.Text(9)), spaces.Discrete(2)), "text that changes"),
        (lambda: gymnasium.wrappers.NormalizeObservation(Counter()), "normalize_observations"),
        (Centred, "Centred keeps running statistics"),
        (lambda: gymnasium.Wrapper(gymnasium.wrappers.NormalizeReward(Counter())), "scale_rewards"),
    ],
)
def test_what_would_be_learned_wrongly_is_refused(env, message):
    with pytest.raises(pa.InputError, match=re.escape(message)):
        play(env)


def test_environments_with_other_spaces_and_idle_settings_are_refused():
    sizes = iter([3, 3, 2])
    with pytest.raises(pa.InputError, match="differ in their spaces"):
        play(lambda: Odd(actions=spaces.Discrete(next(sizes))))
    for setting in ({"noop_max": 5}, {"autoreset_mode": "same_step"}):
        with pytest.raises(pa.InputError, match=next(iter(setting))):
            Environment(Counter, **setting)


@pytest.mark.parametrize(
    "settings", [{"observation_keys": ["a"]}, {"trained": "here"}, {"trained": "elsewhere"}]
)
@pytest.mark.parametrize("space", [GROWING, spaces.Dict(a=BYTES)])
def test_keys_are_left_out_on_request_and_for_a_stored_run(space, settings):
    [step], said = play(observing(space, {"a": [1, 2], "items": ()}), 1, **settings)
    assert step.observed.obs.keys() == {"a"} and not said


def test_a_wrapper_with_fixed_statistics_is_obeyed():
    def make():
        env = gymnasium.wrappers.NormalizeObservation(Odd(obs=np.float32([5])))
        env.update_running_mean, env.obs_rms.mean, env.obs_rms.var = False, 1.0, 4.0
        return env

    np.testing.assert_allclose(play(make, 1)[0][0].observed.obs, 2)


def test_a_time_limit_may_be_text_and_no_error_shows_an_argument():
    assert Environment("CartPole-v1", env_kwargs={"max_episode_steps": "50"}).time_limit == 50
    with pytest.raises(pa.InputError, match="max_episode_steps"):
        Environment("CartPole-v1", env_kwargs={"max_episode_steps": "soon"})
    arguments = {"api_key": "hush" * 2}
    for env in ("CartPole-v1", Counter, Counter()):
        with pytest.raises(pa.InputError, match="api_key") as caught:
            Environment(env, env_kwargs=arguments)
        assert "hushhush" not in "".join(traceback.format_exception(caught.value))


def test_values_that_fit_another_dtype_pass_in_silence():
    steps, said = play(observing(BYTES, np.array([3.0, 255.0])))
    assert steps[0].observed.obs.tolist() == [[3, 255]] * 2 and steps[0].observed.obs.dtype == np.uint8
    assert not said


def test_a_run_warns_once(train, capfd):
    with pytest.warns(UserWarning) as caught:
        train("a2c", Counter, log_info=["cost"], eval_every=16, eval_episodes=1, **SHORT)
    said = "\n".join(str(one.message) for one in caught) + capfd.readouterr().err
    assert said.count("log_info names 'cost'") == 1


@pytest.mark.parametrize("frame_skip", [1, 2])
def test_rewards_and_flags_may_have_one_element(frame_skip):
    replaced = {"reward": np.float32([1.5]), "terminated": [False], "truncated": np.array([False])}
    [step], said = play(lambda: Odd(**replaced), 1, frame_skip=frame_skip)
    assert step.reward.tolist() == [1.5 * frame_skip] * 2 and not step.over.any() and not said


@pytest.mark.parametrize("frame_skip", [1, 2])
@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"reward": np.ones(2)}, "reward must be one number"),
        ({"reward": {"speed": 1.0}}, "reward must be one number"),
        ({"reward": None}, "reward must be one number"),
        ({"terminated": [False, False]}, "terminated must be one boolean"),
        ({"truncated": {"__all__": False}}, "truncated must be one boolean"),
        ({"info": None}, "info from step must be a dict, not None"),
        ({"opening": None}, "info from reset must be a dict, not None"),
        ({"info": {"action_mask": [1, 0]}}, "first reset must give one"),
    ],
)
def test_an_unusable_result_is_named(replaced, message, frame_skip):
    with pytest.raises(pa.InputError, match=message):
        play(lambda: Odd(**replaced), frame_skip=frame_skip)


def test_the_old_api_is_named_behind_a_wrapper():
    class Four(Counter):
        def step(self, action):
            return self.obs, 0.0, False, {}

    with pytest.raises(pa.InputError, match="old Gym API"):
        play(lambda: gymnasium.wrappers.TimeLimit(Four(), 9))


@pytest.mark.parametrize(
    ("space", "obs", "error", "message"),
    [
        (spaces.Discrete(3), 3, pa.InputError, r"obs that is not in Discrete\(3\)"),
        (BYTES, [np.nan, 1], pa.TrainingError, "not finite"),
    ],
)
def test_an_observation_that_the_model_cannot_take_is_named(train, tmp_path, space, obs, error, message):
    with pytest.raises(error, match=message):
        train("ppo", observing(space, obs), out=tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()


def box(size):
    return spaces.Box(-1, 1, (size,))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.slow
def test_odd_dict_keys_train_load_and_resume(train, algorithm):
    parts = {("x", 0): box(1), "a/b": box(2), "a": spaces.Dict(b=box(3)), np.int64(1): box(4), "1": box(5)}
    choices = spaces.Dict({("arm", 1): spaces.Discrete(2), 1: box(2), "1": spaces.Discrete(3)})
    seen = spaces.Dict(list(parts.items()), seed=0)

    def make():
        return Strict(seen, choices if algorithm == "ppo" else spaces.Discrete(2))

    settings = REPLAY if algorithm == "dqn" else SHORT
    run = train(algorithm, make, normalize_observations=True, **settings)
    means = [one.size for name, one in run.agent.get_weights().items() if "obs" in name and "mean" in name]
    assert sorted(means) == [1, 2, 3, 4, 5]
    obs = gymnasium.vector.utils.batch_space(seen, 3).sample()
    np.testing.assert_equal(pa.load(run.dir).predict(obs), run.agent.predict(obs))
    assert pa.resume(run.dir, env=make, steps=48, quiet=True).summary["steps"] == 48


def test_a_key_that_cannot_be_stored_is_named(train):
    key = enum.Enum("Sensor", "LEFT").LEFT
    with pytest.raises(pa.InputError, match=r"Sensor\.LEFT"):
        train("a2c", lambda: Strict(spaces.Dict({key: box(1)}), spaces.Discrete(2)), **SHORT)


class Licensed(Strict):
    """Only one copy can be open."""

    is_open = False

    def __init__(self):
        if Licensed.is_open:
            raise RuntimeError("The licence is in use.")
        Licensed.is_open = True
        super().__init__(spaces.Box(0, 255, (1, 12, 12), np.uint8), spaces.Discrete(2))

    def close(self):
        Licensed.is_open = False


def test_a_simulator_of_which_one_copy_can_be_open(train, monkeypatch):
    monkeypatch.setattr(f"{fit_mean_frame.__module__}._STEPS", 200)
    with pytest.raises(pa.InputError, match=r"licence is in use.*num_envs=1"):
        train("a2c", Licensed, **SHORT)
    with pytest.raises(pa.InputError, match="must return an environment"):
        train("a2c", Licensed, wrappers=["builtins:id"])
    run = train("a2c", Licensed, frame_normalization="mean", **SHORT | {"num_envs": 1})
    assert run.agent.get_weights()["preprocessing/obs/samples"] == 200 and not Licensed.is_open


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
