"""The networks of centralised training: each agent's own, and those that see the whole team."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.core.bases import Model
from parl_agents.models.encoders import split_critic_only, without_keys
from parl_agents.models.off_policy import EncodedMLP, ReplayModel
from parl_agents.settings.models import MemberModelSettings, NetworkSettings


class MemberModel(ReplayModel):
    """One agent's model under QMIX or MADDPG. It has an output for each action, or each dimension of it."""

    settings_class = MemberModelSettings
    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s = self.settings_class.parse({"activation": "relu"} | settings)
        self.critic_only = tuple(s.critic_only)
        space, s = self._add_memory(split_critic_only(observation_space, self.critic_only)[0], s)
        self.network = self._network(space, 0, spaces.width(action_space), 0.1, s)
        self._finish(s)

    def recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        """Apply the memory to the observation without its `critic_only` keys."""
        return super().recall(without_keys(obs, self.critic_only), first, state)

    @paddle.jit.not_to_static
    def forward(self, obs: Nest) -> Tensor:
        return self.network(without_keys(obs, self.critic_only))


class JointModel(Model):
    """The policies' models, and a `central` network. Agent k follows the model `policy_of[k]`.

    An observation has the agents' `views`, their `masks`, whether each is at its `first` step, and for the
    central network `central`: the `state`, and which agents are `present`.
    """

    central: Any

    def __init__(self, models: Sequence[nn.Layer], policy_of: Sequence[int]) -> None:
        super().__init__()
        self.members, self._policy_of = nn.LayerList(models), tuple(policy_of)

    def forward(self, obs: Nest) -> list[Tensor]:
        """Return each agent's output. The agents of one policy go through its model as one batch."""
        outputs: dict[int, Tensor] = {}
        for model, agents in self._groups():
            views = _concat([obs["views"][k] for k in agents], 0)
            outputs.update(zip(agents, _split(model(views), len(agents), 0), strict=True))
        return [outputs[k] for k in sorted(outputs)]

    def initial_state(self, batch: int) -> Nest:
        models = (self.members[policy] for policy in self._policy_of)
        return tuple(one.initial_state(batch) if hasattr(one, "initial_state") else () for one in models)

    def recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        """Replace each view by the features of its agent's memory, which resets at its own first step."""
        views, states = list(obs["views"]), list(state)
        for model, agents in self._groups():
            if nests.leaves(state[agents[0]]):
                steps = _concat([(views[k], obs["first"][k]) for k in agents], 1)
                features, after = model.recall(*steps, _concat([state[k] for k in agents], 0))
                features, after = _split(features, len(agents), 1), _split(after, len(agents), 0)
                for i, k in enumerate(agents):
                    views[k], states[k] = features[i], after[i]
        return obs | {"views": tuple(views)}, tuple(states)

    def _groups(self) -> list[tuple[Any, list[int]]]:
        """List each policy's model with the agents that follow it."""
        return [
            (model, [k for k, own in enumerate(self._policy_of) if own == policy])
            for policy, model in enumerate(self.members)
        ]


class Mixer(Model):
    """QMIX's mixing network. A hypernetwork of the state gives its weights, which are never negative."""

    def __init__(self, space: Any, agents: int, width: int) -> None:
        super().__init__()
        self._sizes = (agents * width, width, width, 1)
        self.hypernetwork = EncodedMLP(space, 0, sum(self._sizes), 0.3, _relu([2 * width]))

    def forward(self, q: Tensor, central: Nest) -> Tensor:
        w1, b1, w2, b2 = self.hypernetwork(central).split(self._sizes, 1)
        w1 = w1.abs().reshape([-1, q.shape[1], b1.shape[1]])
        hidden = F.elu(paddle.bmm(q.unsqueeze(1), w1).squeeze(1) + b1)
        return (hidden * w2.abs()).sum(1) + b2.squeeze(1)


class Sum(Model):
    """VDN's mixer, which adds the agents' values (Sunehag et al., 2018)."""

    def forward(self, q: Tensor, central: Nest) -> Tensor:
        return q.sum(1)


class CentralCritics(Model):
    """MADDPG's critics: a Q-network for each agent, of the state and of all agents' actions."""

    def __init__(self, space: Any, action_spaces: Sequence[Any], widths: Sequence[int]) -> None:
        super().__init__()
        extra = sum(map(spaces.width, action_spaces))
        self.critics = nn.LayerList([EncodedMLP(space, extra, 1, 1.0, _relu(widths)) for _ in action_spaces])

    def forward(self, central: Nest, joint_actions: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return each agent's value [B, N] of its entry in `joint_actions`. Absent agents' actions are 0."""
        present, values = central["present"].split(len(self.critics), 1), []
        for critic, joint in zip(self.critics, joint_actions, strict=True):
            values.append(critic(central, *(one * there for one, there in zip(joint, present, strict=True))))
        return paddle.concat(values, 1)


def _relu(widths: Sequence[int]) -> NetworkSettings:
    return NetworkSettings(hidden_sizes=list(widths), activation="relu")


def _concat(batches: list[Nest], axis: int) -> Nest:
    if len(batches) == 1:
        return batches[0]
    return nests.map_leaves(lambda *leaves: paddle.concat(leaves, axis), *batches)


def _split(whole: Nest, count: int, axis: int) -> list[Nest]:
    pieces = [leaf.split(count, axis) for leaf in nests.leaves(whole)]
    return [nests.refill(whole, (one[k] for one in pieces)) for k in range(count)]
