"""The benchmarks' own environments and scripted players.

The peers import this module too, so it needs only Gymnasium and NumPy.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np


class Task(NamedTuple):
    """A task of the suite: its budget of steps, the return to reach, and the episodes that score it."""

    env: str
    steps: int
    reference: float
    episodes: int = 20


# The references are RL Baselines3 Zoo's PPO, tuned for each task; for FrozenLake and Taxi the optimum,
# and for Breakout gymnax's PPO after 10,000,000 steps.
SMALL = {
    "CartPole": Task("CartPole-v1", 100_000, 500),
    "Acrobot": Task("Acrobot-v1", 200_000, -73.5),
    "MountainCar": Task("MountainCar-v0", 500_000, -110.4),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 100_000, 88.3),
    "Pendulum": Task("Pendulum-v1", 200_000, -172),
    "LunarLander": Task("LunarLander-v3", 500_000, 242),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 500_000, 271),
    "FrozenLake": Task("FrozenLake-v1", 200_000, 0.74, 200),
    "Taxi": Task("Taxi-v4", 200_000, 7.9, 50),
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 100_000, 0.964),
    "Breakout": Task("MinAtar/Breakout-v1", 1_000_000, 28),
}
# The best published PPO: the Zoo's on HalfCheetah, and Tianshou's on the others.
MUJOCO = {
    "HalfCheetah": Task("HalfCheetah-v5", 1_000_000, 5819, 10),
    "Hopper": Task("Hopper-v5", 1_000_000, 2609, 10),
    "Walker2d": Task("Walker2d-v5", 1_000_000, 3589, 10),
    "Ant": Task("Ant-v5", 1_000_000, 3258, 10),
}
# No setting may be chosen by these, though BipedalWalker has limited how fast PPO's γ rises.
# The references are Gymnasium's reward thresholds, or the optimum.
HELD_OUT = {
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 150_000, 9100, 10),
    "Reacher": Task("Reacher-v5", 200_000, -3.75),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 200_000, 0.85, 100),
    "CliffWalking": Task("CliffWalking-v1", 100_000, -13, 1),
    "BipedalWalker": Task("BipedalWalker-v3", 500_000, 300, 10),
}
SUITE = SMALL | MUJOCO | HELD_OUT
GROUPS = {"small": SMALL, "mujoco": MUJOCO, "held-out": HELD_OUT}

# Each has the factor and the shift of the observations, and the factor of the rewards.
UNITS = {"own": (1, 0, 1), "shifted": (100, 1000, 1), "large": (1, 0, 1000), "small": (1, 0, 0.001)}


class Anonymous(gymnasium.Env):
    """A task without its id, its class and its `info`, so that only its spaces choose a recipe's settings."""

    def __init__(self, task: str, units: str = "own") -> None:
        self._env = _make(SUITE[task].env)
        self._factor, self._shift, self._reward_factor = UNITS[units]
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space
        if self._shift:
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.observation_space.shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._converted(self._env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self._env.step(action)
        return self._converted(obs), self._reward_factor * reward, terminated, truncated, {}

    def _converted(self, obs: Any) -> Any:
        return (self._factor * obs + self._shift).astype(np.float32) if self._shift else obs


def _make(env_id: str) -> gymnasium.Env:
    if env_id.startswith("MinAtar") and env_id not in gymnasium.registry:
        import minatar.gym

        minatar.gym.register_envs()
    env = gymnasium.make(env_id, disable_env_checker=True)
    if env_id.startswith("minigrid"):
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(env)
    if env_id.startswith("CliffWalking"):
        return gymnasium.wrappers.TimeLimit(env, 200)
    return env


def hidden_cartpole() -> gymnasium.Env:
    """Make CartPole without its velocities, so that a policy needs a memory."""
    return _showing("CartPole-v1", [0, 2])


def hidden_pendulum() -> gymnasium.Env:
    """Make Pendulum without its velocity."""
    return _showing("Pendulum-v1", [0, 1])


def _showing(env_id: str, shown: list[int]) -> gymnasium.Env:
    env = gymnasium.make(env_id)
    space = gymnasium.spaces.Box(env.observation_space.low[shown], env.observation_space.high[shown])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: np.take(obs, shown), space)


class Recall(gymnasium.Env):
    """Shows one of several cues, then blank steps, and at last pays 1 for the action that names the cue."""

    def __init__(self, cues: int = 6, blanks: int = 10) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (cues + 1,))
        self.action_space, self._blanks = gymnasium.spaces.Discrete(cues), blanks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._steps = self.np_random.integers(self.action_space.n), 0
        return self._observed(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        is_answer = self._steps > self._blanks
        self._steps += 1
        return self._observed(), float(is_answer and action == self._cue), is_answer, False, {}

    def _observed(self) -> np.ndarray:
        """Return the cue, which only the first step shows, and a flag that asks for the answer."""
        obs = np.zeros(self.observation_space.shape, np.float32)
        obs[self._cue], obs[-1] = self._steps == 0, self._steps > self._blanks
        return obs


class BitFlipping(gymnasium.Env):
    """Andrychowicz et al. (2017): turn random bits into other random bits, in as many flips as there are."""

    def __init__(self, bits: int = 15) -> None:
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gymnasium.spaces.Dict(
            {key: gymnasium.spaces.MultiBinary(bits) for key in keys}
        )
        self.action_space, self._bits = gymnasium.spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        self._flips = 0
        return self._observed(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._state[action] ^= 1
        self._flips += 1
        reward = float(self.compute_reward(self._state, self._goal, {}))
        return self._observed(), reward, reward == 0, self._flips == self._bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Return 0 where the goal is reached, and -1 elsewhere."""
        return -(achieved_goal != desired_goal).any(-1).astype(np.float32)

    def _observed(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._state.copy(),
            "achieved_goal": self._state.copy(),
            "desired_goal": self._goal,
        }


class RandomFrames(gymnasium.Env):
    """Stacks of random frames, with Pong's six actions. An episode never ends."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 42, 42), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.observation_space.sample(), 1.0, False, False, {}


LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def perfect_tictactoe(obs: dict[str, np.ndarray]) -> int:
    """Play PettingZoo's tic-tac-toe by minimax, and choose at random among equal moves."""
    own, other = (frozenset(np.flatnonzero(obs["observation"][:, :, k]).tolist()) for k in (0, 1))
    values = {cell: -_minimax(other, own | {cell}) for cell in np.flatnonzero(obs["action_mask"]).tolist()}
    return np.random.choice([cell for cell in values if values[cell] == max(values.values())])


@functools.cache
def _minimax(own: frozenset[int], other: frozenset[int]) -> int:
    """Return the value of a position for the player to move."""
    if any(other.issuperset(line) for line in LINES):
        return -1
    return max((-_minimax(other, own | {cell}) for cell in set(range(9)) - own - other), default=0)


def takes_and_blocks(obs: dict[str, np.ndarray]) -> int:
    """Play PettingZoo's Connect Four: win if possible, else block a winning move, else move at random."""
    board, columns = obs["observation"], np.flatnonzero(obs["action_mask"]).tolist()
    rows = {column: np.flatnonzero(~board[:, column].any(1))[-1] for column in columns}
    for player in (0, 1):
        winning = [column for column in columns if _makes_four(board[:, :, player], rows[column], column)]
        if winning:
            return np.random.choice(winning)
    return np.random.choice(columns)


def _makes_four(discs: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        r, c = row + down, column + right
        count = 0
        while 0 <= r < 6 and 0 <= c < 7 and discs[r, c]:
            r, c, count = r + down, c + right, count + 1
        return count

    return any(run(d, r) + run(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))


def random_play(env: gymnasium.Env, episodes: int) -> float:
    """Return the mean return of random actions, over episodes with the seeds from 0 on."""
    env.action_space.seed(0)
    total = 0.0
    for seed in range(episodes):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += float(reward)
            is_over = terminated or truncated
    return total / episodes


class Tours(gymnasium.vector.VectorEnv):
    """Travelling salesmen: each visits random cities in the unit square, and returns to where he began.

    The observation has where each city and home lie from the salesman. A reward is minus a leg's length.
    """

    metadata: ClassVar = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int = 1, cities: int = 10) -> None:
        spaces, self.num_envs, self._count = gymnasium.spaces, num_envs, cities
        self.single_observation_space = spaces.Dict(
            cities=spaces.Box(-2, 2, (cities, 3)),
            cities_mask=spaces.MultiBinary(cities),
            home=spaces.Box(-2, 2, (3,)),
        )
        self.single_action_space = spaces.Discrete(cities)
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._places = self.np_random.random((self.num_envs, self._count + 1, 2), np.float32)
        self._here, self._open = self._places[:, -1], np.ones((self.num_envs, self._count), np.int8)
        return self._observed(), {}

    def step(self, action: np.ndarray) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        rows = np.arange(self.num_envs)
        if not self._open[rows, action].all():
            raise ValueError("A city was visited twice.")
        leg = self._observed()["cities"][rows, action, 2]
        self._here, self._open[rows, action] = self._places[rows, action], 0
        obs, is_over = self._observed(), ~self._open.any(1)
        reward = -leg - is_over * obs["home"][:, 2]
        return self.reset()[0] if is_over.all() else obs, reward, is_over, np.zeros_like(is_over), {}

    def _observed(self) -> dict[str, np.ndarray]:
        offsets = self._places - self._here[:, None]
        seen = np.concatenate([offsets, np.linalg.norm(offsets, axis=2, keepdims=True)], 2)
        return {"cities": seen[:, :-1], "cities_mask": self._open.copy(), "home": seen[:, -1]}


def nearest_city(obs: dict[str, np.ndarray]) -> np.ndarray:
    """Choose for `Tours` by the greedy rule: go to the nearest city that is still open."""
    return np.where(obs["cities_mask"], obs["cities"][..., 2], np.inf).argmin(-1)
