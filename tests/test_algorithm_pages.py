"""Each algorithm has a page in the manual, whose table of defaults is that of its recipe."""

import runpy

import pytest
from toys import ROOT

from parl_agents.config import recipes
from parl_agents.training.planning import plan

SCRIPT = runpy.run_path(str(ROOT / "docs/make_defaults.py"))


@pytest.mark.parametrize("algorithm", recipes.algorithms())
def test_the_page_has_the_recipes_defaults(algorithm):
    page = (ROOT / f"docs/algorithms/{algorithm}.md").read_text(encoding="utf-8")
    assert page == SCRIPT["filled"](algorithm, page), "run `make reference`"


@pytest.mark.parametrize(
    ("algorithm", "column", "env"),
    [("ppo", "Atari", "ALE/Breakout-v5"), ("sac", "MuJoCo", "HalfCheetah-v5"), ("dqn", "Default", "Taxi-v4")],
)
def test_a_column_is_what_a_run_on_such_a_task_gets(algorithm, column, env):
    config, shown = plan(algorithm, env, None, {})[0], SCRIPT["defaults"](algorithm, column)
    used = config.learner.model_dump(mode="json") | {"steps": config.run.steps}
    assert used == {key: shown[key] for key in used}
