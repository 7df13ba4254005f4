"""`parl-agents export`: a policy as ONNX or as a Paddle inference model, checked against the agent."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents._references import NOT_IMPORTABLE
from parl_agents._runtime import onnx_runtime
from parl_agents._spaces import MASK_KEY
from parl_agents.config.config import Config
from parl_agents.errors import InputError, TrainingError, unknown
from parl_agents.preprocessors import frames as pixels
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import checked_path, open_output, require
from parl_agents.training.trained import load

if TYPE_CHECKING:
    from parl_agents.tools.policy_graph import PolicyGraph

Arrays = dict[str, np.ndarray]
# paddle2onnx runs in its own process, which an unknown operation ends. Its default optimiser would run pip.
_CONVERT = "import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], opset_version=17, optimize_tool=None)"


def export(dir: str, out: str, best: bool, policy: str | None, trust: bool = False) -> None:
    """Export the policies of the run in `dir`. The arguments are the flags of `parl-agents export`."""
    path, run = checked_path(out, ".onnx", ".json"), StoredRun(dir)
    config, state = run.config(trust=trust), run.checkpoint(best).state
    if path.suffix.lower() == ".onnx":
        require("export")
    from parl_agents.tools.policy_graph import PolicyGraph

    # The export is checked on the CPU, and a GPU rounds otherwise.
    trained = load(dir, best=best, device="cpu", trust=trust)
    if policy is not None and policy not in filter(None, trained.policies):
        raise unknown("policy", policy, filter(None, trained.policies))
    if (masked := state.get("masked_agents")) is None:  # Format 1 does not say.
        masked = [] if config.env == NOT_IMPORTABLE else config.find_env().masked_agents
    is_view = config.environment.central_critic or config.environment.observe_others
    chosen = list(trained.policies) if policy is None else [policy]
    tags = [re.sub(r"[^\w-]", "_", name) for name in chosen]
    if len(set(tags)) < len(tags):
        raise InputError("The policies' names give the same file name. Export each with --policy.")
    targets = [path.with_stem(f"{path.stem}-{tag}") if len(chosen) > 1 else path for tag in tags]
    for name, target in zip(chosen, targets, strict=True):
        _check_vacant(target)
        if trained.policies[name].preprocessing.observations.needs_float64:
            raise InputError(
                "An export takes float32, and this policy reads a float64 number that varies too little for "
                "that precision, as a timestamp does. Subtract its offset in the environment, and train "
                "again."
            )
    for name, target in zip(chosen, targets, strict=True):
        agents = [agent for agent in trained.policy_of if trained.policy_of[agent] == name]
        about = _about(config) | ({"agents": agents} if config.team else {})
        takes_mask = any(agent in masked for agent in agents)
        _write(PolicyGraph(trained.policies[name], takes_mask, is_view), target, about)
        print(f"Wrote {target}, which agrees with the agent. {_sidecar(target).name} describes it.")


def _check_vacant(path: Path) -> None:
    """Raise if `path`, or the weights file of a Paddle model beside it, would replace another's file."""
    checked_path(path, path.suffix.lower())
    weights = path.with_suffix(".pdiparams")
    is_earlier_export = path.exists() and _sidecar(path).exists()
    if path.suffix.lower() == ".json" and weights.exists() and not is_earlier_export:
        raise InputError(f"Cannot write {path}: its weights would replace {weights}. Choose another name.")


def _write(graph: PolicyGraph, path: Path, about: dict[str, Any]) -> None:
    """Export the graph in a scratch folder, compare it with the agent, and only then write its files."""
    example = graph.example(2)
    names = list(graph.expected(example))
    with tempfile.TemporaryDirectory() as scratch:
        stem = Path(scratch, "policy")
        _save_program(graph, example, stem)
        is_onnx = path.suffix.lower() == ".onnx"
        run = _to_onnx(stem, graph.input_names, names) if is_onnx else _paddle_runner(stem)
        for batch, entities in ((1, None), (33, None), *([(5, 37)] if graph.growing else [])):
            inputs = graph.example(batch, entities)
            outputs = dict(zip(names, run(inputs), strict=True))
            _check(outputs, graph.expected(inputs))
        described = {"inputs": _forms(inputs, graph.growing), "outputs": _forms(outputs), **about}
        contents = {_sidecar(path): json.dumps(described, indent=2).encode()}
        if not is_onnx:
            contents[path.with_suffix(".pdiparams")] = stem.with_suffix(".pdiparams").read_bytes()
        contents[path] = stem.with_suffix(path.suffix.lower()).read_bytes()
    for target, data in contents.items():
        with open_output(target) as file:
            file.write(data)


def _save_program(graph: PolicyGraph, example: Arrays, stem: Path) -> None:
    import paddle

    from parl_agents.backend.graphs import quiet
    from parl_agents.tools.policy_graph import convertible_operations

    specs = [
        paddle.static.InputSpec(
            [None if isinstance(n, str) else n for n in form["shape"]], form["dtype"], name
        )
        for name, form in _forms(example, graph.growing).items()
    ]
    try:
        with convertible_operations(), quiet(), warnings.catch_warnings(), contextlib.redirect_stdout(None):
            warnings.simplefilter("ignore")
            paddle.jit.save(graph, str(stem), [specs], skip_prune_program=True)
    except Exception as error:
        raise TrainingError(
            f"Paddle cannot record this model as a graph with any batch size:\n{error}"
        ) from error


def _to_onnx(stem: Path, inputs: list[str], outputs: list[str]) -> Callable[[Arrays], list[np.ndarray]]:
    """Convert the saved Paddle model, and return a function that runs the result."""
    import onnx

    files = [str(stem.with_suffix(ending)) for ending in (".json", ".pdiparams", ".onnx")]
    result = subprocess.run([sys.executable, "-c", _CONVERT, *files], capture_output=True, text=True)
    if result.returncode or not (model := onnx.load(files[2])).graph.output:
        raise TrainingError(
            f"paddle2onnx cannot convert this model:\n{(result.stdout + result.stderr)[-2000:]}"
        )
    for given, name in zip(model.graph.output, outputs, strict=True):
        model.graph.node.append(onnx.helper.make_node("Identity", [given.name], [name]))
        given.name = name
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    used = {name for node in model.graph.node for name in node.input}
    for unused in [one for one in model.graph.initializer if one.name not in used]:  # The critic's weights.
        model.graph.initializer.remove(unused)
    for node in [one for one in model.graph.node if one.op_type == "Constant" and one.output[0] not in used]:
        model.graph.node.remove(node)
    onnx.save(model, files[2])
    session = onnx_runtime().InferenceSession(files[2], providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(outputs, {name: arrays[name] for name in inputs})


def _paddle_runner(stem: Path) -> Callable[[Arrays], list[np.ndarray]]:
    import paddle

    from parl_agents.backend.graphs import quiet

    def run(arrays: Arrays) -> list[np.ndarray]:
        with quiet():
            results = paddle.jit.load(str(stem))(*map(paddle.to_tensor, arrays.values()))
        return [one.numpy() for one in (results if isinstance(results, (list, tuple)) else [results])]

    return run


def _check(found: Arrays, expected: Arrays) -> None:
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape or not np.allclose(found[name], wanted, rtol=1e-3, atol=1e-4):
            raise TrainingError(
                f"The export's {name} differs from the agent's, so it was not written. Check the model for "
                "code that acts differently in a static graph."
            )


def _forms(arrays: Arrays, growing: Collection[str] = ()) -> dict[str, Any]:
    """Describe each array. An axis of any length has a name in place of a number."""
    forms = {}
    for name, one in arrays.items():
        free = ["batch", "actions" if name.endswith(MASK_KEY) else "entities"][: 1 + (name in growing)]
        forms[name] = {"shape": [*free, *one.shape[len(free) :]], "dtype": one.dtype.name}
    return forms


def _about(config: Config) -> dict[str, Any]:
    """Describe what happens before the graph. Arguments may be secret, so only their names are given."""
    s = config.environment
    about = {
        "env": config.env,
        "env_kwargs": list(map(str, s.env_kwargs)),
        "wrappers": [name for one in s.wrappers for name in ([one] if isinstance(one, str) else one)],
        "frame_skip": s.frame_skip or 1,
    }
    if not pixels.changes_images(s):
        return about
    frames = {"grayscale": s.grayscale, "max_of_last_two": s.sticky_actions is not None, "size": s.frame_size}
    method = (
        "In this order. Resize by area; stack channels first, the newest last, and zeros before the first."
    )
    return about | {"frames": frames | {"stack": s.frame_stack or 1, "method": method}}


def _sidecar(path: Path) -> Path:
    return path.with_name(f"{path.name}.about.json")
