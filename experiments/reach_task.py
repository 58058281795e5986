"""One task under several observations, to check that learning does not depend on their form.

python ppo_cvae_surprise.py --env-id experiments.reach_task:Reach-pixels-v0
"""

from typing import Any

import gymnasium as gym
import numpy as np

IMAGE_SIDE = 16
GOAL_RADIUS = 0.15
STEP_LENGTH = 0.15
AFFINE_MAPS: dict[str, Any] = {  # the scale and the offset of each vector observation
    "vector": (1, 0),
    "offset": (1, 1000),
    "scaled": (np.array([1000, 0.001, 0.001, 1000]), 0),
}


class ReachEnv(gym.Env):
    """A point in the unit square moves to a goal. Both start at random, at least 0.5 apart.

    The reward is the decrease in distance, plus 1 at the goal, all times `reward_scale`.
    """

    def __init__(self, observation: str, reward_scale: float = 1.0) -> None:
        self.observation = observation
        self.reward_scale = reward_scale
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        if observation == "pixels":
            self.observation_space = gym.spaces.Box(0, 255, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)

    def observe(self) -> np.ndarray:
        if self.observation in AFFINE_MAPS:
            scale, offset = AFFINE_MAPS[self.observation]
            return (scale * np.append(self.position, self.goal) + offset).astype(np.float32)
        image = np.full((IMAGE_SIDE, IMAGE_SIDE, 3), 60, np.uint8)
        for channel, point in enumerate([self.position, self.goal]):
            row, column = np.rint(point * (IMAGE_SIDE - 3)).astype(int)
            image[row : row + 3, column : column + 3, channel] = 255
        return image

    def get_distance(self) -> float:
        return float(np.linalg.norm(self.position - self.goal))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.goal = np.zeros(2)
        while self.get_distance() < 0.5:
            self.position, self.goal = self.np_random.random((2, 2))
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        previous_distance = self.get_distance()
        self.position = np.clip(self.position + STEP_LENGTH * action, 0, 1)
        success = self.get_distance() < GOAL_RADIUS
        reward = self.reward_scale * (previous_distance - self.get_distance() + success)
        return self.observe(), reward, success, False, {"is_success": success}


for name in [*AFFINE_MAPS, "pixels"]:
    gym.register(
        f"Reach-{name}-v0",
        f"{__name__}:ReachEnv",
        max_episode_steps=20,
        kwargs={"observation": name},
    )
