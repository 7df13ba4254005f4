"""Prints docs/reference/settings.md from the settings in the code. `make reference` runs this."""

import json

from parl_agents.config import recipes
from parl_agents.settings import algorithms, groups, models, off_policy, offline
from parl_agents.settings.base import Settings

print("""# Settings

Give a setting as `--set key=value`, as a line of a `--config` file, or as a keyword of `pa.train`.
The defaults below are those of the classes. A [recipe](../guides/training.md#recipes) comes over them, and
`parl-agents recipes ppo Hopper-v5` prints what a run would use. `make docs` writes this page.""")


def table(group: type[Settings], known: type[Settings] = Settings) -> None:
    title = str(group.__doc__).removeprefix("The settings of ").rstrip(".")
    print(f"\n## {title[0].upper()}{title[1:]}\n\n| setting | default | meaning |\n|---|---|---|")
    schema = group.model_json_schema()["properties"]
    for name, field in group.model_fields.items():
        if name not in known.model_fields or known.model_fields[name].default != field.default:
            options = ", ".join(f"`{option}`" for option in schema[name].get("enum", ()))
            default = json.dumps(field.get_default(call_default_factory=True, validated_data={})).strip('"')
            print(f"| `{name}` | `{default}` | {field.description}{options and f' One of {options}.'} |")


for group in (
    groups.RunSettings,
    groups.ActorSettings,
    groups.EnvSettings,
    groups.TeamSettings,
    groups.AgentSettings,
    models.NetworkSettings,
):
    table(group)
every = dict.fromkeys(recipes.of(name).settings_class for name in recipes.algorithms())
for group in dict.fromkeys(one.model_settings for one in (algorithms.PPOSettings, *every)):
    if group is not models.NetworkSettings:
        table(group, models.NetworkSettings)
table(algorithms.AlgorithmSettings)
families = (algorithms.OnPolicySettings, off_policy.OffPolicySettings, offline.OfflineSettings)
for family in (*families, algorithms.AlgorithmSettings):
    if family in families:
        table(family, algorithms.AlgorithmSettings)
    for group in [one for one in every if issubclass(one, family)]:
        table(group, family)
        del every[group]
