"""Algorithms from outside the package: those of the manual, as a module `mine`, and some with state."""

import collections
import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import math
import operator
import re
import sys
import threading
import types

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from pydantic import Field
from toys import ROOT, same_weights

import parl_agents as pa
from parl_agents import cli
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C, DQN, IQL, PPO, SAC, LossOutput, OffPolicy, OnPolicy
from parl_agents.models import DefaultModel
from parl_agents.schedules import LinearDecayScheduler
from parl_agents.settings import A2CSettings, PPOSettings

TINY = {"num_envs": 2, "rollout_steps": 8, "learning_rate_schedule": "constant"}
SMALL = TINY | {"hidden_sizes": [8]}
REPLAY = SMALL | {"learning_starts": 16, "updates_per_step": 0.25}
OWN = {"AWR": SMALL | {"beta": 0.5}, "SoftQ": REPLAY | {"alpha": 0.5}}

pytestmark = pytest.mark.filterwarnings("error:.*eagerly")


@pytest.fixture
def mine(tmp_path, monkeypatch):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/custom-algorithms.md").read_text(), re.DOTALL
    )
    (tmp_path / "mine.py").write_text("\n".join(block.partition("run = pa.train")[0] for block in blocks))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module("mine")
    del sys.modules["mine"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AWR", {"steps": 30_000}),
        (
            "SoftQ",
            {
                "steps": 7_000,
                "normalize_observations": True,
                "n_step": 5,
                "updates_per_step": 0.25,
                "hidden_sizes": [64, 64],
                "minibatch_size": 64,
                "tau": 0.02,
            },
        ),
    ],
)
@pytest.mark.slow
def test_it_learns(train, mine, name, settings):
    assert pa.evaluate(train(getattr(mine, name), "CartPole-v1", **settings).dir, 5).mean_return > 100


@pytest.mark.parametrize("name", OWN)
@pytest.mark.slow
def test_it_is_compiled_resumes_exactly_and_agrees_with_stock_paddle(train, mine, fast_paths, name):
    run = functools.partial(train, getattr(mine, name), "CartPole-v1", **OWN[name])
    stock = run(steps=64, compile=False, precision="float32").agent.get_weights()
    assert not fast_paths
    whole = run(steps=64, precision="float32").agent.get_weights()
    assert fast_paths["graphs"] >= fast_paths["flat optimizer"] >= 4
    assert same_weights(
        whole, pa.resume(run(steps=32, precision="float32").dir, 64, quiet=True).agent.get_weights()
    )
    for key, array in stock.items():
        np.testing.assert_allclose(whole[key], array, atol=1e-4)


@pytest.mark.parametrize(("name", "actors"), [("AWR", 1), ("SoftQ", 0)])
@pytest.mark.slow
def test_the_commands_take_it(mine, capsys, name, actors):
    own = next(key for key in OWN[name] if key not in REPLAY)
    given = [
        f"mine:{name}",
        "CartPole-v1",
        "--steps=48",
        *(f"--set={key}={value}" for key, value in OWN[name].items() if key != own),
    ]
    assert cli.main(["train", *given, f"--actors={actors}", f"--set={own}=0.25", "--out=run"]) == 0
    assert cli.main(["resume", "run", "--steps=96", "--actors=0"]) == 0
    assert cli.main(["eval", "run", "--episodes=1"]) == 0
    assert cli.main(["export", "run", "--out=policy.json"]) == 0
    assert getattr(pa.load("run").alg.settings, own) == 0.25 and type(pa.load("run").alg) is getattr(
        mine, name
    )
    with open("space.yaml", "w") as file:
        file.write(f"{own}: [0.125]")
    assert cli.main(["tune", *given, "--space=space.yaml", "--trials=1", "--out=search"]) == 0
    assert cli.main(["train", "--config=search/best.yaml", "--out=best"]) == 0
    assert getattr(pa.load("best").alg.settings, own) == 0.125


def test_it_takes_its_ancestors_recipe_under_its_own_defaults(train):
    class Settings(PPOSettings):
        epochs: int = 3

    class Mine(PPO):
        settings_class = Settings

    settings = train(Mine, "CartPole-v1", steps=8, num_envs=1, rollout_steps=8).agent.alg.settings
    assert (settings.epochs, settings.gamma, settings.minibatch_size) == (3, 0.995, 256)


@pytest.mark.slow
def test_a_class_without_a_name_goes_to_workers_and_is_asked_for_again(train, fast_paths):
    class Settings(A2CSettings):
        weight: float = 2.0

    class Local(A2C):
        settings_class = Settings

        def loss(self, batch):
            calls.append(1)
            return self.settings.weight * super().loss(batch).loss

    calls = []
    run = train(Local, "CartPole-v1", steps=64, actors=1, **TINY)
    assert len(calls) == 4 and not fast_paths["graphs"]  # It has not said that it may be compiled.
    with pytest.raises(pa.InputError, match="pass the class as algorithm="):
        pa.load(run.dir)
    assert pa.resume(run.dir, 80, algorithm=Local, actors=0, quiet=True).summary["steps"] == 80
    assert len(pa.evaluate(run.dir, 1, algorithm=Local).returns) == 1


class Curious(PPO):
    """Has a layer, a parameter, a tensor and a number of its own, which its loss reads as they change."""

    compilable = True

    def __init__(self, model, **settings):
        super().__init__(model, **settings)
        self.predictor, self.offset = paddle.nn.Linear(4, 1), paddle.create_parameter([1], "float32")
        self.level, self.weight = paddle.zeros([1]), 1.0

    def loss(self, batch):
        output = super().loss(batch)
        error = (self.predictor(batch.obs) + self.offset - self.level).square().mean()
        return LossOutput(self.weight * output.loss + error, output.metrics | {"error": error})

    def update(self, rollout):
        self.level, self.weight = self.level + 1, 0.5 * self.weight
        return super().update(rollout)


@pytest.mark.slow
def test_an_algorithms_own_attributes_learn_reach_its_graph_and_are_saved(train):
    run = functools.partial(train, Curious, "CartPole-v1", epochs=2, **SMALL)
    half, whole, stock = run(steps=32), run(steps=64).agent, run(steps=64, compile=False).agent
    assert not paddle.equal_all(half.agent.alg.predictor.weight, whole.alg.predictor.weight)
    assert same_weights(pa.resume(half.dir, 64, quiet=True).agent.get_state(), whole.get_state())
    for key, array in stock.get_state().items():
        np.testing.assert_allclose(whole.get_state()[key], array, atol=1e-4)


class NoisyCritics(SAC):
    compilable = True

    def critic_loss(self, batch):
        return super().critic_loss(batch._replace(reward=batch.reward + paddle.rand(batch.reward.shape)))

    def actor_loss(self, batch):
        return super().actor_loss(batch._replace(obs=batch.obs + paddle.rand(batch.obs.shape)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*eagerly")
def test_losses_that_draw_random_numbers_draw_them_as_eager_paddle_does(train):
    run = functools.partial(train, NoisyCritics, "Pendulum-v1", steps=32, **REPLAY)
    compiled = run(precision="float32").agent.get_weights()
    for key, array in run(compile=False).agent.get_weights().items():
        np.testing.assert_allclose(compiled[key], array, atol=1e-3)


@pytest.fixture(scope="module")
def weights_of_a2c(tmp_path_factory):
    out = tmp_path_factory.mktemp("a2c") / "run"
    return pa.train(
        "a2c", "CartPole-v1", steps=32, actors=0, out=out, quiet=True, **SMALL
    ).agent.get_weights()


@pytest.mark.parametrize(
    ("impurity", "reason"),
    [
        (lambda self, batch: batch.reward.numpy().sum(), "numpy"),
        (lambda self, batch: setattr(self, "calls", 1), "sets self.calls"),
        (lambda self, batch: next(self.helper), "reads helper"),
    ],
)
def test_a_loss_that_cannot_be_recorded_runs_eagerly_with_a_warning(train, weights_of_a2c, impurity, reason):
    class Impure(A2C):
        compilable, helper = True, itertools.count()

        def loss(self, batch):
            impurity(self, batch)
            return super().loss(batch)

    with pytest.warns(UserWarning, match=f"Impure.loss cannot be compiled.*{reason}"):
        weights = train(Impure, "CartPole-v1", steps=32, **SMALL).agent.get_weights()
    for key, array in weights_of_a2c.items():
        np.testing.assert_allclose(weights[key], array, atol=1e-5)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    total: int


class Remembering(A2C):
    def __init__(self, model, **settings):
        super().__init__(model, **settings)
        self.history, self.recent, self.phase = [], collections.deque(maxlen=2), None
        self.helper = types.SimpleNamespace(rng=np.random.default_rng(0), seen=collections.Counter(), act=abs)
        self.last = Frozen(0)
        self.decay, self.aliases = LinearDecayScheduler(1.0, 9), model.parameters()

    def update(self, rollout):
        self.history.append({(1, "a"): np.float32(self.helper.rng.random()), 2: [math.inf, np.arange(2)]})
        self.recent.append({self.decay.step()})
        self.helper.seen[len(self.history) % 2] += 1
        self.phase, self.last = f"after {len(self.history)}", Frozen(self.last.total + 1)
        return super().update(rollout)


def test_lists_and_helper_objects_are_kept_over_a_resume(train):
    run = functools.partial(train, Remembering, "CartPole-v1", compile=False, **SMALL)
    whole, resumed = run(steps=48).agent.alg, pa.resume(run(steps=32).dir, 48, quiet=True).agent.alg
    assert len(resumed.history) == 3 and resumed.aliases[0] is resumed.model.parameters()[0]
    for read in ("history", "recent", "phase", "last", "helper.seen", "helper.act"):
        assert len({repr(operator.attrgetter(read)(alg)) for alg in (whole, resumed)}) == 1


@pytest.mark.parametrize(
    ("value", "is_late"),
    [(threading.Lock(), False), ([paddle.nn.Linear(1, 1)], False), (types.SimpleNamespace(), True)],
)
def test_state_that_cannot_be_saved_is_refused_unless_get_state_saves_it(value, is_late):
    class Keeping(A2C):
        def get_state(self):
            return super().get_state() | self.own_state()

        def own_state(self):
            return {"own": np.array(self.extra is value)}

    lost, kept = (kind(DefaultModel(Box(0, 1, (1,)), Discrete(2))) for kind in (A2C, Keeping))
    for alg in (lost, kept):
        if is_late:
            alg.refresh()
        alg.extra = value
    assert kept.get_state()["own"]
    with pytest.raises(pa.InputError, match=r"A2C\.extra.*a resumed run would lose it"):
        lost.get_state()


def test_an_attribute_that_is_mistaken_for_a_setting_stops_the_run(train):
    with pytest.raises(pa.InputError, match=r"alg\.gamma would have no effect"):
        train("a2c", "CartPole-v1", callback=lambda update: setattr(update.agent.alg, "gamma", 0.5), **TINY)


@pytest.mark.parametrize(("kind", "settings"), [(A2C, {}), (DQN, {"learning_starts": 16})])
def test_a_second_group_of_parameters_learns_as_in_one_group(train, kind, settings):
    class Grouped(kind):
        def parameter_groups(self):
            parameters = self.model.parameters()
            return {"model": parameters[:2], "second": parameters[2:]}

    run = functools.partial(train, env="CartPole-v1", steps=32, compile=False, **TINY, **settings)
    assert same_weights(run(Grouped).agent.get_weights(), run(kind).agent.get_weights())


class Split(DQN):
    """Has a second group, which its step may name."""

    def parameter_groups(self):
        parameters = self.model.parameters()
        return {"model": parameters[:2], "group1": parameters[2:]}


class Spelled(Split):
    def train_step(self, batch):
        self.minimize(batch, model=self.loss, group1=self.loss)


class Computed(Split):
    def train_step(self, batch):
        self.minimize(batch, model=self.loss, **{f"group{self.updates > 0:d}": self.loss})


class Declared(Computed):
    optimizer_names = ("model", "group1")


@pytest.mark.parametrize("kind", [Spelled, Declared])
def test_a_group_that_a_step_names_has_its_own_optimizer(train, kind):
    algorithm = train(kind, "CartPole-v1", steps=32, **REPLAY).agent.alg
    assert list(algorithm.engine.optimizers) == ["model", "group1"]


def test_a_computed_name_of_an_optimizer_has_to_be_declared(train):
    with pytest.raises(pa.InputError, match="listed in optimizer_names"):
        train(Computed, "CartPole-v1", steps=32, **REPLAY)


@pytest.mark.parametrize(
    ("kind", "method", "settings"),
    [
        (PPO, "loss", {"env": "CartPole-v1", "epochs": 1, **SMALL}),
        (DQN, "loss", {"env": "CartPole-v1", "memory": "gru", "sequence_length": 4, "burn_in": 0, **REPLAY}),
        (IQL, "critic_loss", {"env": None, "hidden_sizes": [8], "steps": 1}),
    ],
)
def test_a_loss_is_at_most_the_sixth_frame_from_the_update(
    train, monkeypatch, tmp_path, kind, method, settings
):
    def spy(self, batch):
        frames = [frame.function for frame in inspect.stack(0)]
        if "update" in frames and "validate" not in frames:
            depths.append(frames.index("update") + 1)
        return loss(self, batch)

    depths, loss = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, spy)
    if kind is IQL:
        settings = settings | {"dataset": pa.record("random", "CartPole-v1", steps=64, out=tmp_path / "data")}
    train(kind, compile=False, **{"steps": 32} | settings)
    assert depths and max(depths) <= 6


def test_the_mark_decides_which_classes_are_the_users_wherever_they_stand():
    class Acting(A2C):
        __module__ = A2C.__module__

        def act(self, *inputs, **options):
            return super().act(*inputs, **options)

    plain, acting = (kind(DefaultModel(Box(0, 1, (1,)), Discrete(2))).get_weights() for kind in (A2C, Acting))
    assert any(key.endswith("progress") for key in acting.keys() - plain.keys())


def test_the_class_names_its_model_and_its_agent(train):
    class Counting(PolicyAgent):
        def update(self, experience):
            return super().update(experience) | {"counted": experience.steps}

    class Mine(A2C):
        agent_class = Counting

        @staticmethod
        def model_class(*spaces):
            return DefaultModel(*spaces, hidden_sizes=[5])

    run = train(Mine, "CartPole-v1", steps=16, **TINY)
    assert json.loads((run.dir / "metrics.jsonl").read_text())["counted"] == 16
    assert pa.load(run.dir, algorithm=Mine).alg.model.critic.head.weight.shape == [5, 1]
    with pytest.raises(pa.InputError, match="hidden_sizes can be used only with the built-in model"):
        train(Mine, "CartPole-v1", hidden_sizes=[6])


class Clashing(A2CSettings):
    steps: int = Field(3)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (dict, "subclass of OnPolicy, OffPolicy"),
        ("test_learner:Curios", "Did you mean 'Curious'"),
        (OnPolicy, r"needs a method loss\(batch\)"),
        (OffPolicy, "has no model_class"),
        (type("Clash", (A2C,), {"settings_class": Clashing}), "defines a setting steps"),
        (type("Steps", (A2C,), {"loss": lambda self, batch: batch.reward}), r"scalar tensor.*\[8, 2\]"),
        (type("Const", (A2C,), {"loss": lambda self, batch: batch.reward.sum()}), "none of the parameters"),
    ],
)
def test_a_wrong_algorithm_is_named(train, algorithm, message):
    with pytest.raises(pa.InputError, match=message):
        train(algorithm, "CartPole-v1", steps=16, **TINY)


class Annealed(DefaultModel):
    compilable = True

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.temperature = 1.0

    def policy_and_value(self, obs):
        policy, value = super().policy_and_value(obs)
        return policy.logits / self.temperature, value


class Late(A2C):
    compilable = True

    def loss(self, batch):
        return getattr(self, "weight", 1.0) * super().loss(batch).loss


@pytest.mark.slow
def test_a_graph_follows_a_models_number_and_an_attribute_that_comes_late(train):
    def change(update):
        update.agent.alg.model.temperature *= 0.7
        update.agent.alg.weight = -1.0

    run = functools.partial(train, Late, "CartPole-v1", model=Annealed, steps=112, callback=change, **TINY)
    with pytest.warns(UserWarning, match="keeps changing"):
        compiled = run()
    for key, array in run(compile=False).agent.get_weights().items():
        np.testing.assert_allclose(compiled.agent.get_weights()[key], array, atol=1e-5)
    assert pa.load(compiled.dir).alg.model.temperature == pytest.approx(0.7**7)


def test_a_shared_config_is_rewound_by_a_resume_but_not_by_loading_weights():
    shared = {"scale": 1.0, "key": "hunter2"}

    def make():
        (model := Annealed(Box(0, 1, (1,)), Discrete(2))).config = shared
        (alg := A2C(model)).refresh()
        return alg

    trained, loaded, resumed = make(), make(), make()
    shared["scale"] = 2.0
    weights, state = trained.get_weights(), trained.get_state()
    assert not any(b"hunter2" in array.tobytes() for array in (weights | state).values())
    shared["scale"] = 3.0
    loaded.set_weights(weights)
    assert loaded.model.config == {"scale": 2.0, "key": "hunter2"} and shared["scale"] == 3.0
    resumed.set_weights(weights)
    resumed.set_state(state)
    assert resumed.model.config is shared and shared["scale"] == 2.0


class Biased(DQN):
    """Acts by its target network, a layer of its own and a number that training changes."""

    def __init__(self, model, **settings):
        super().__init__(model, **settings)
        self.extra, self.favourite, self.record = paddle.nn.Linear(4, 2), 0, -np.inf

    def select_action(self, obs, action_mask, greedy):
        bias = paddle.assign(np.float32([0, 99 * self.favourite * self.progress]))
        return (self.target(obs) + self.extra(obs) + bias).argmax(1)

    def train_step(self, batch):
        self.favourite = 1
        super().train_step(batch)


@pytest.mark.slow
def test_what_acting_reads_reaches_workers_load_and_export(train, tmp_path):
    run = train(Biased, "CartPole-v1", steps=96, actors=1, **REPLAY)
    assert run.agent.buffer.storage.arrays["action"][60:89].all()
    assert same_weights(pa.load(run.dir).get_weights(), run.agent.get_weights())
    assert pa.load(run.dir).predict(np.random.randn(20, 4)).all()
    assert cli.main(["export", str(run.dir), f"--out={tmp_path}/policy.json"]) == 0


def test_a_layer_that_no_optimizer_has_is_refused(train):
    class Forgetful(SAC):
        def __init__(self, model, **settings):
            super().__init__(model, **settings)
            self.extra = paddle.nn.Linear(3, 1)

    with pytest.raises(pa.InputError, match=r"No optimiser has the parameter self\.extra\.weight"):
        train(Forgetful, "Pendulum-v1", steps=16, **SMALL)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"critic_loss": lambda self, b: self.bellman_error(b, b.reward[:, None])}, r"shape \[128, 1\]"),
        ({"critic_loss": lambda self, b: b.mean(b.reward[:, None] - b.reward)}, "for each transition"),
        ({"train_step": lambda self, b: self.minimize(b, critic=self.critic_loss(b))}, "not its result"),
        ({"train_step": lambda self, b: self.minimize(b, q=self.critic_loss)}, "Choose from: actor, critic"),
        ({"select_action": lambda self, obs, *_: obs}, r"select_action must give.*\[3, 1\], not \[3, 3\]"),
        ({"parameter_groups": lambda self: self.model.parameters()}, "lists by name"),
        ({"actor_loss": lambda self, b: (self.log_temperature.sum(), {"steps": 1.0})}, "Rename it"),
        ({"parameter_groups": lambda self: SAC.parameter_groups(self) | {"third": []}}, "group 'third'"),
        ({"learning_rate": -1.0}, "set to -1"),
    ],
)
def test_an_off_policy_mistake_is_named(train, methods, message):
    with pytest.raises(pa.InputError, match=message):
        train(type("Wrong", (SAC,), methods), "Pendulum-v1", steps=32, compile=False, **REPLAY)
