"""Exports against the agent. The command makes its own check too; these use other inputs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import paddle
import pytest
from gymnasium import spaces
from teams import Signs
from toys import Counter, CountingMemory, Strict

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.tools import export as export_module
from parl_agents.tools import policy_graph

pytestmark = pytest.mark.slow

TINY = {"steps": 24, "num_envs": 2, "rollout_steps": 4, "learning_rate": 0.03}


def export(run, name="policy.onnx", *flags):
    if name.endswith(".onnx") and sys.version_info >= (3, 13):
        assert main(["export", str(run.dir), "--out", str(run.dir / name), *flags]) == 2
        pytest.skip("paddle2onnx has no wheel for this Python")
    assert main(["export", str(run.dir), "--out", str(run.dir / name), *flags]) == 0
    return run.dir / name


_CONVERT_EACH_LINE = """
import json, sys
for line in sys.stdin:
    _, _, program, *sys.argv[1:] = json.loads(line)
    exec(program)
    print("converted", flush=True)
"""


@pytest.fixture(scope="module", autouse=True)
def one_converter():
    """Run all conversions in one process, since each new one would import Paddle again."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}

    def run(command, **_):
        print(json.dumps(command), file=process.stdin, flush=True)
        is_done = any("converted" in line for line in process.stdout)
        return subprocess.CompletedProcess(command, int(not is_done), "", "")

    with (
        subprocess.Popen([sys.executable, "-c", _CONVERT_EACH_LINE], **pipes) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(export_module, "subprocess", SimpleNamespace(run=run))
        yield


@pytest.fixture(autouse=True)
def onnxruntime_has_no_complaint(capfd):
    yield
    assert "onnxruntime" not in capfd.readouterr().err


def call(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((one.name for one in session.get_outputs()), session.run(None, inputs), strict=True))


def test_normalisers_and_bounds_are_in_the_graph_and_paddles_loads_in_a_fresh_process(train, monkeypatch):
    monkeypatch.setattr(export_module, "subprocess", subprocess)  # This one converts as the command does.
    run = train("a2c", "Pendulum-v1", **TINY | {"learning_rate": 0.3})
    obs = 5 * np.random.randn(70, 3).astype(np.float32)
    expected = run.agent.predict(obs)
    assert np.abs(expected).max() == 2 and np.ptp(expected) > 0.1
    np.testing.assert_allclose(call(export(run), obs=obs)["action"], expected, atol=1e-4)
    program = f"""
import paddle, numpy
config = paddle.inference.Config({str(export(run, "p.json"))!r}, {str(run.dir / "p.pdiparams")!r})
config.disable_onednn()
predictor = paddle.inference.create_predictor(config)
assert predictor.get_input_names() == ["obs"]
print(predictor.run([paddle.to_tensor({obs.tolist()})])[0].tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    np.testing.assert_allclose(json.loads(result.stdout.splitlines()[-1]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "env"), [("sac", "Pendulum-v1"), ("td3", "Hopper-v5"), ("dqn", "PongNoFrameskip-v4")]
)
def test_an_off_policy_run(train, algorithm, env):
    run = train(algorithm, env, steps=24, learning_starts=16, minibatch_size=4, buffer_size=128)
    space = run.agent.observation_space
    obs = np.array([space.sample() for _ in range(5)], np.uint8 if space.dtype == np.uint8 else np.float32)
    np.testing.assert_allclose(call(export(run), obs=obs)["action"], run.agent.predict(obs), atol=1e-4)


def test_frames_go_in_as_uint8_and_their_making_is_described(train):
    run = train("a2c", "PongNoFrameskip-v4", frame_normalization="scale", **TINY | {"learning_rate": 1e-4})
    obs = np.random.randint(256, size=(9, 4, 42, 42), dtype=np.uint8)
    np.testing.assert_array_equal(call(export(run), obs=obs)["action"], run.agent.predict(obs))
    about = json.loads((run.dir / "policy.onnx.about.json").read_text())
    assert about["inputs"] == {"obs": {"shape": ["batch", 4, 42, 42], "dtype": "uint8"}}
    assert (about["frame_skip"], about["frames"]["size"], about["frames"]["max_of_last_two"]) == (4, 42, True)


@pytest.mark.parametrize("memory", ["lstm", "gru", "transformer", "latent"])
def test_memory_is_explicit_state(train, memory):
    run = train("a2c", "Pendulum-v1", memory=memory, **TINY)
    path, step = export(run), None
    forms = json.loads((run.dir / "policy.onnx.about.json").read_text())["inputs"]
    state = {
        name: np.zeros([5, *form["shape"][1:]], form["dtype"])
        for name, form in forms.items()
        if "state" in name
    }
    for t in range(4):
        obs, first = np.random.randn(5, 3).astype(np.float32), (np.arange(5) == t) | (t == 0)
        step = run.agent.act(obs, step and step.state, first, greedy=True)
        outputs = call(path, obs=obs, first=first, **state)
        state = {name: outputs[f"next_{name}"] for name in state}
        np.testing.assert_allclose(outputs["action"], step.action, atol=1e-4)


@pytest.mark.parametrize("distribution", ["squashed", "beta"])
def test_nested_spaces_with_a_mask_and_a_privileged_part(train, distribution):
    seen = spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(0, 1, (2, 2))]),
        action_mask=spaces.MultiBinary(7),
        secret=spaces.Box(0, 1, (2,)),
    )
    done = spaces.Dict(
        p=spaces.MultiDiscrete([2, 2]),
        q=spaces.Box(1, 9, (2,), int),
        r=spaces.Discrete(3, start=-1),
        s=spaces.MultiBinary(2),
    )
    seen["action_mask"].sample = lambda: np.ones(7, np.int8)
    run = train("a2c", lambda: Strict(seen, done), critic_only=["secret"], distribution=distribution, **TINY)
    obs = {
        "a": (np.array([2, 4]), np.ones((2, 2, 2), np.float32)),
        "action_mask": np.float32([[0, 1, 1, 0, 0, 0, 1]] * 2),
    }
    outputs = call(
        export(run), **{"obs/a/0": obs["a"][0], "obs/a/1": obs["a"][1], "obs/action_mask": obs["action_mask"]}
    )
    assert outputs["action/p"].tolist() == [[1, 0]] * 2 and outputs["action/r"].tolist() == [1, 1]
    for key, expected in run.agent.predict(obs).items():
        np.testing.assert_array_equal(outputs[f"action/{key}"], expected)


def test_each_policy_of_several_with_masks_from_info(train):
    run = train("a2c", Signs, central_critic=True, **TINY)
    export(run)
    found = call(
        run.dir / "policy-picker.onnx",
        obs=np.array([3, 4]),
        action_mask=np.array([[0, 0, 1], [0, 1, 0]], bool),
    )
    assert found["action"].tolist() == [2, 1]
    found = call(run.dir / "policy-mover.onnx", obs=np.float32([[1]]))
    np.testing.assert_allclose(
        found["action/go"], run.agent.predict({"mover": [[1]]})["mover"]["go"], atol=1e-5
    )


def test_attention_over_the_other_agents(train):
    run = train("a2c", Signs, observe_others=True, encoder="attention", **TINY)
    inputs = {
        "obs": np.float32([[1]]),
        "obs/others": np.float32([[[0, 1], [0, 0]]]),
        "obs/others_mask": np.float32([[1, 0]]),
    }
    found = call(export(run, "m.onnx", "--policy", "mover"), **inputs)
    expected = run.agent.predict({"mover": [[1]], "picker_0": [4]}, {"picker_0": [[1, 1, 1]]})["mover"]
    np.testing.assert_allclose(found["action/go"], expected["go"], atol=1e-5)


class Plain(pa.Model):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.layer = paddle.nn.Linear(1, 3)

    def policy(self, obs):
        return paddle.nn.LeakyReLU(0.3)(self.layer(obs))[:, :2]

    def value(self, obs):
        return self.layer(obs)[:, 2]


@pytest.mark.parametrize("model", [Plain, CountingMemory])
def test_a_users_model(train, model):
    run = train("a2c", Counter, model=model, **TINY)
    memory = (
        {"first": np.array([True, False]), "state/count": np.float32([4, 4])}
        if model is CountingMemory
        else {}
    )
    outputs = call(export(run), obs=np.float32([[9], [-9]]), **memory)
    step = run.agent.act(
        [[9], [-9]], {"count": np.float32([4, 4])} if memory else None, [True, False], greedy=True
    )
    assert outputs["action"].tolist() == step.action.tolist()
    assert not memory or outputs["next_state/count"].tolist() == [1, 5]


def test_an_export_that_disagrees_is_not_written(train, monkeypatch, capfd):
    run = train("a2c", "Pendulum-v1", **TINY)
    monkeypatch.setattr(policy_graph, "_to_env", lambda space, x: x + 0.1)
    assert main(["export", str(run.dir), "--out", str(run.dir / "p.json")]) == 1
    assert "differs from the agent's" in capfd.readouterr().err and not list(run.dir.glob("p.*"))


def test_an_export_overwrites_only_its_own_files_and_holds_no_secret(train, tmp_path):
    wrappers = [{"gymnasium.wrappers:ClipReward": {"max_reward": 7654321}}]
    run = train("a2c", "Pendulum-v1", env_kwargs={"g": 9.87654}, wrappers=wrappers, **TINY)
    (tmp_path / "other.pdiparams").write_text("another's")
    (tmp_path / "link").symlink_to(checkpoint := max((run.dir / "checkpoints").iterdir()))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    taken = ("other.json", "link/p.json", checkpoint / "checkpoint.json", run.dir / "summary.json")
    for out in (*taken, run.dir / "checkpoints/p.json"):
        assert main(["export", str(run.dir), "--out", str(tmp_path / out)]) == 2
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert export(run, "p.json") == export(run, "p.json")
    about = json.loads((run.dir / "p.json.about.json").read_text())
    assert (about["env_kwargs"], about["wrappers"]) == (["g"], ["gymnasium.wrappers:ClipReward"])


def test_a_policy_that_needs_float64_is_refused(train, capfd):
    run = train("a2c", lambda: Strict(spaces.Box(1e12, 1e12 + 9, (1,), float), spaces.Discrete(2)), **TINY)
    assert main(["export", str(run.dir), "--out", str(run.dir / "p.json")]) == 2
    assert "Subtract its offset" in capfd.readouterr().err


OFF_POLICY = TINY | {"learning_starts": 8, "hidden_sizes": [8], "minibatch_size": 4}
STORED = {"steps": 2, "hidden_sizes": [8], "eval_every": None}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", "CartPole-v1", OFF_POLICY | {"memory": "lstm", "quantiles": 3}),
        ("oac", "Pendulum-v1", OFF_POLICY | {"memory": "gru", "compile": False}),
        ("a2c", "classic/tictactoe_v3", TINY | {"encoder": "grid"}),
        ("iql", "Pendulum-v1", STORED),
        ("cql", "Pendulum-v1", STORED),
    ],
)
def test_memories_boards_and_offline_policies_export(train, tmp_path, algorithm, env, settings):
    if settings is STORED:
        settings = settings | {"dataset": pa.record("random", env, steps=20, out=tmp_path / "data")}
    path = export(train(algorithm, env, **settings), "policy.json")
    about = json.loads(path.with_name("policy.json.about.json").read_text())
    assert ("first" in about["inputs"]) == ("memory" in settings) and "action" in about["outputs"]
