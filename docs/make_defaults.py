"""Fills in the tables of defaults in docs/algorithms/ from the recipes. `make reference` runs this.

A table stands between the two marker comments. Its first column names a setting, its last says what that
means, and both are written by hand. Each column between them is a kind of task, and is written here.
"""

import json
import re
from pathlib import Path

from parl_agents.config import recipes
from parl_agents.config.config import Config

FOLDER = Path(__file__).parent / "algorithms"
TABLE = re.compile(
    r"(?<=<!-- defaults: `make reference` fills in the values -->\n\n)(\|.*\n)+(?=\n<!-- end -->)"
)
KINDS = {
    "Default": ["default"],
    "Continuous": ["default", "continuous"],
    "MuJoCo": ["default", "continuous", "many-actions", "mujoco"],
    "Images": ["default", "pixels"],
    "Atari": ["default", "pixels", "atari"],
}
"""The kinds of environment, as a recipe knows them, that each column stands for."""


def defaults(algorithm: str, column: str) -> dict[str, object]:
    """Return all settings of a run with the built-in model, on the column's kind of task."""
    recipe = recipes.of(algorithm)
    tuned = recipe.settings_for(recipe.section_names(KINDS[column], {}, has_own_model=False))
    own = {key: value for key, value in tuned.items() if key in recipe.setting_names}
    return Config.parse(own | {"algorithm": algorithm, "env": column}).flat()


def written(value: object) -> str:
    """Return a value as it can be given to `--set`."""
    if type(value) is int and value >= 1000 and value % 1000 == 0:
        return f"{value / 1e6:g}M" if value >= 1e6 else f"{value // 1000}k"
    return json.dumps(value, separators=(",", ":")).strip('"')


def filled(algorithm: str, page: str) -> str:
    """Return the text of an algorithm's page, with the present defaults in its table."""
    table = TABLE.search(page)
    if table is None:
        raise SystemExit(f"{algorithm}.md has no table of defaults between its marker comments.")
    head, rule, *rows = table[0].splitlines()
    columns = [defaults(algorithm, name) for name in head.split(" | ")[1:-1]]
    lines = [head, rule]
    for row in rows:
        name, *_, meaning = row.split(" | ")
        lines.append(" | ".join([name, *(written(one[name.strip("| `")]) for one in columns), meaning]))
    return page.replace(table[0], "\n".join(lines) + "\n")


if __name__ == "__main__":
    for algorithm in recipes.algorithms():
        path = FOLDER / f"{algorithm}.md"
        path.write_text(filled(algorithm, path.read_text(encoding="utf-8")), encoding="utf-8")
