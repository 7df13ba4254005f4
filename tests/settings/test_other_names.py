"""The names of Stable-Baselines3's settings lead to ours."""

import re

import numpy as np
import pytest
from toys import ROOT

import parl_agents as pa
from parl_agents.config import recipes
from parl_agents.config.config import Config
from parl_agents.settings.other_names import NAMES
from parl_agents.training.planning import plan


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [
        ("ppo", "n_steps", "`rollout_steps`"),
        ("dqn", "n_steps", "`n_step`"),
        ("ppo", "clip_range_vf", "`value_clip_range`"),
        ("ppo", "normalize", "`normalize_observations` and `scale_rewards`"),
        ("dqn", "exploration_final_eps", "`final_epsilon`"),
        ("sac", "gradient_steps", "`updates_per_step`"),
        ("sac", "her", "`hindsight`"),
    ],
)
def test_a_name_of_stable_baselines3_leads_to_ours(algorithm, theirs, ours):
    with pytest.raises(pa.InputError, match=ours) as refusal:
        plan(algorithm, "CartPole-v1", None, {theirs: 1})
    assert "Did you mean" not in str(refusal.value)


def test_those_names_are_the_manuals_and_lead_to_settings_that_exist():
    page, known = (ROOT / "docs/guides/sb3.md").read_text(encoding="utf-8"), set()
    for name in recipes.algorithms():
        known |= Config.parse({"algorithm": name, "env": "any"}).flat().keys()
    for theirs, ours in NAMES.items():
        assert f"| `{'`, `'.join(theirs.split())}` | {ours} |" in page
        assert set(re.findall(r"`(\w+)`", ours)) <= known and not known & set(theirs.split())


def test_the_table_of_sb3s_names_gives_its_standard_deviation(train):
    with pytest.raises(pa.InputError, match=r"log_std_init − log\(\(high − low\) / 2\)"):
        train("ppo", "Pendulum-v1", log_std_init=0)
    converted = 0 - np.log((2 - -2) / 2)
    run = train("a2c", "Pendulum-v1", steps=1, learning_rate=1e-9, initial_log_scale=converted)
    assert run.agent.act(np.zeros((1, 3))).info["dist_params"]["scale"] == pytest.approx(1)
