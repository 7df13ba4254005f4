"""A run that someone else made runs none of its code, and a run's secrets stay in its config."""

import json
import shutil
import stat
import sys

import numpy as np
import pytest
from teams import Signs
from toys import Counter

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file, trust
from parl_agents.storage.checkpoints import Checkpoints
from parl_agents.tools import histories, plot

TINY = {"steps": 4, "num_envs": 1, "rollout_steps": 4}
THEIRS = """
from toys import Counter as Env, ValueIsObservation as Model
from parl_agents.algorithms import A2C
from teams import right_pick as script

class Algorithm(A2C): pass
def schedule(progress): return 1.0
def wrapper(env): return env
"""


@pytest.fixture
def hand_over(tmp_path, monkeypatch):
    """Provides the module `theirs`. The call makes all runs so far another user's, and forgets the module."""
    (tmp_path / "theirs.py").write_text(THEIRS)
    monkeypatch.syspath_prepend(tmp_path)

    def hand_over():
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
        sys.modules.pop("theirs", None)

    yield hand_over
    sys.modules.pop("theirs", None)


def edit(run, **settings):
    path = run / "config.yaml"
    path.write_text(config_file.dumps(config_file.read(path) | settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("algorithm", "theirs:Algorithm"),
        ("env", "theirs:Env"),
        ("env", "theirs:CartPole-v1"),
        ("model", "theirs:Model"),
        ("wrappers", ["theirs:wrapper"]),
        ("learning_rate_schedule", "theirs:schedule"),
    ],
)
def test_a_strangers_code_runs_only_if_it_is_trusted_or_named_again(train, hand_over, capsys, key, value):
    run = train(**{"algorithm": "a2c", "env": "CartPole-v1", key: value} | TINY).dir
    hand_over()
    record = ["record", run, "--steps", 1, "--out", run / "data"]
    for command in (["eval", run], ["resume", run], record, ["train", "--config", run / "config.yaml"]):
        assert main(list(map(str, command))) == 2
        assert f"{key}: 'theirs:" in capsys.readouterr().err
    assert histories.read(histories.find_runs([run])[0], "updates") and "theirs" not in sys.modules
    assert main(["eval", str(run), "--episodes", "1", "--trust"]) == 0
    assert pa.resume(run, 8, quiet=True, **{key: value}).summary["steps"] == 8
    assert pa.evaluate(run, 1).returns  # The user has trained it now.


@pytest.mark.slow
def test_the_users_own_run_can_move_but_its_code_cannot_be_changed(train, hand_over, tmp_path):
    run = shutil.move(train("a2c", Counter, **TINY).dir, tmp_path / "moved")
    edit(run, steps=8, env_kwargs={"reward": 2.0})
    assert pa.evaluate(run, 1).returns == [6]
    edit(run, env="theirs:Env")
    for call in (pa.evaluate, pa.make_env, pa.resume, lambda run: pa.evaluate(pa.load(run))):
        with pytest.raises(pa.InputError, match="env: 'theirs:Env'"):
            call(run)
    pa.resume(run, env=lambda reward: Counter(), quiet=True)  # That vouches for nothing in the config.
    with pytest.raises(pa.InputError, match="--trust"):
        pa.evaluate(run)
    assert "theirs" not in sys.modules and pa.evaluate(pa.load(run), 1, trust=True).returns == [6]


@pytest.mark.slow
def test_a_strangers_cluster_is_not_contacted(train, monkeypatch):
    run = train("a2c", "CartPole-v1", **TINY).dir
    edit(run, actors=1, cluster="127.0.0.1:9")
    monkeypatch.setattr("parl_agents.cluster.xparl.check_master", pytest.fail)
    with pytest.raises(pa.InputError, match=r"cluster: '127\.0\.0\.1:9'"):
        pa.resume(run, 8)
    assert pa.evaluate(run, 1).returns and pa.resume(run, 8, actors=0, quiet=True).summary["steps"] == 8


@pytest.mark.slow
def test_frozen_and_scripted_agents_of_a_stranger(train, hand_over):
    source = train(
        "a2c", Signs, fixed_agents={"picker_0": "theirs:script"}, **TINY, entropy_schedule="theirs:schedule"
    )
    frozen = TINY | {"fixed_agents": {"picker_1": {"run": source.dir}}}
    run = train("a2c", Signs, **frozen).dir
    scripted = train("a2c", Signs, fixed_agents={"picker_0": "theirs:script"}, **TINY).dir
    assert pa.evaluate(run, 1).returns
    hand_over()
    for call in (
        lambda: pa.load(run),
        lambda: train("a2c", Signs, **frozen),
        lambda: pa.evaluate(scripted, env=Signs),
        lambda: pa.load(scripted).predict({"picker_0": [3]}),
    ):
        with pytest.raises(pa.InputError, match="'theirs:sc"):
            call()
    assert pa.evaluate(scripted, 1, env=Signs, fixed_agents={"picker_0": "random"}).returns
    assert train("a2c", Signs, init_from=source.dir, **TINY) and "theirs" not in sys.modules
    assert pa.load(train("a2c", Signs, trust=True, **frozen).dir)


def test_a_strangers_waiting_seed_cannot_trust_itself(hand_over, tmp_path, capsys):
    for more, error in (({"env": "theirs:Env"}, "theirs:Env"), ({"trust": True}, "Unknown setting 'trust'")):
        (tmp_path / "seed-0.yaml").write_text(json.dumps({"algorithm": "a2c", "env": "CartPole-v1"} | more))
        assert main(["resume", str(tmp_path)]) == 2 and error in capsys.readouterr().err
    assert "theirs" not in sys.modules


def test_a_strangers_calls_of_the_environment_are_not_repeated(train, hand_over):
    def call(update):
        update.call("set_wrapper_attr", "kinematics_integrator", "some/file")

    run = train("a2c", "CartPole-v1", callback=call, **TINY).dir
    pa.resume(run, 8, quiet=True)
    hand_over()
    with pytest.raises(pa.InputError, match="set_wrapper_attr"):
        pa.resume(run, 12)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"env": "mpe2:mpe/simple_spread_v4", "device": "gpu:1", "log_info": ["a:b"]}, []),
        ({"env": "FrozenLake-v1", "env_kwargs": {"map_name": "8x8", "desc": ["SF", "FG"]}}, []),
        ({"wrappers": [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 5}}]}, []),
        ({"model": "parl_agents.models:ActorCritic", "algorithm": "parl_agents.algorithms:PPO"}, []),
        ({"env": "Ant-v5", "eval_env_kwargs": {"xml_file": "../a.xml"}}, ["eval_env_kwargs.xml_file"]),
        ({"wrappers": [{"gymnasium.wrappers:RecordVideo": {"video_folder": "a"}}]}, ["wrappers"]),
        ({"env": "mpe2:os.system"}, ["env"]),
        ({"env": "parl_agents._references:resolve"}, ["env"]),
        ({"model": "parl_agents.models.default:Any"}, ["model"]),
        ({"model": "parl_agents.models.default:np.load"}, ["model"]),
        ({"optimizer": "a:b", "eval_opponent": "a:b"}, ["eval_opponent", "optimizer"]),
        ({"dataset": "a", "init_from": "b", "cluster_key": "c"}, ["cluster_key", "dataset", "init_from"]),
    ],
)
def test_what_needs_trust(settings, named):
    assert sorted(trust.named(settings)) == named


def test_a_name_cannot_hide_as_bytes():
    with pytest.raises(pa.InputError, match="binary"):
        config_file.with_assignments({}, ["env_kwargs={!!binary eG1sX2ZpbGU=: a/b}"])


def test_training_needs_no_home_folder_to_write_in(train, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    assert pa.evaluate(train("a2c", Counter, **TINY).dir, 1).returns == [3]


def with_account(api_key):
    return Counter()


@pytest.mark.slow
def test_a_secret_is_in_the_config_alone(train, tmp_path, capsys):
    secret = {"env_kwargs": {"api_key": "hunter2"}, "eval_env_kwargs": {"api_key": "hunter3"}}
    runs = [
        train("a2c", with_account, eval_every=4, eval_episodes=1, seed=seed, quiet=False, **TINY | more).dir
        for seed, more in enumerate([secret, secret, secret | {"env_kwargs": {"api_key": "hunter4"}}])
    ]
    holders = [path for path in runs[0].rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
    assert holders == [runs[0] / "config.yaml"] and stat.S_IMODE(holders[0].stat().st_mode) == 0o600
    assert isinstance(
        Checkpoints(runs[0] / "checkpoints").read().state["settings"]["env_kwargs"], str
    )  # No CRC.
    labels = plot.grouped([histories.read(one)[0] for one in histories.find_runs(runs)])
    with pytest.raises(pa.InputError) as refusal:
        train("a2c", with_account, env_kwargs={"api_key": "hunter2", "map": np.zeros(1)})
    assert len(labels) == 2 and "hunter" not in f"{list(labels)} {refusal.value} {capsys.readouterr()}"
