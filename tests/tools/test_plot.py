"""What a reader can tell from a plot."""

import json
from xml.etree import ElementTree

from toys import Counter

from parl_agents.cli import main

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6}


def drawn(*arguments, out):
    assert main(["plot", *map(str, arguments), "--out", str(out)]) == 0
    return [element.text for element in ElementTree.parse(out).iter("{http://www.w3.org/2000/svg}text")]


def test_the_algorithm_and_environment_are_named_and_small_returns_keep_their_digits(train, tmp_path):
    a2c, ppo = (train(name, Counter, env_kwargs={"reward": 0.15}, **TINY).dir for name in ("a2c", "ppo"))
    assert {"a2c on toys:Counter", "0.45"} <= set(drawn(a2c, out=tmp_path / "a.svg"))
    starts = {text.partition(": ")[0] for text in drawn(a2c, ppo, out=tmp_path / "a.svg")}
    assert {"a2c on toys:Counter", "ppo on toys:Counter"} <= starts


def test_one_outlier_does_not_flatten_a_panel(train, tmp_path):
    run = train("a2c", Counter, **TINY).dir
    lines = [{"steps": i, "seconds": i, "vf_loss": 1e9 if i == 7 else 700 + i} for i in range(1, 21)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    texts = drawn(run, "--health", out=tmp_path / "a.svg")
    assert {"710", "1 off the scale, to 1,000,000,000.0"} <= set(texts)
    assert any(text.startswith("a2c on toys:Counter") for text in texts)
