"""Sparse MiniGrid tasks with one-hot views and `is_success`. Needs `pip install -e ".[minigrid]"`.

python ppo_cvae_surprise.py --env-id experiments.minigrid_tasks:DoorKey-8x8-v0
"""

from typing import Any

import gymnasium as gym
import minigrid  # noqa: F401 (registers its ids)
import numpy as np


class OneHotTask(gym.Wrapper):
    """Observes only the 7×7 view, with each cell's object, color and state as categories."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(gym.make(f"MiniGrid-{name}", disable_env_checker=True, **kwargs).unwrapped)
        self.observation_space = gym.spaces.MultiDiscrete(np.tile([11, 6, 3], (7, 7, 1)), np.uint8)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs["image"], info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        info = {"is_success": float(reward) > 0} if terminated or truncated else {}
        return obs["image"], float(reward), terminated, truncated, info


for name in [key.removeprefix("MiniGrid-") for key in gym.registry if key.startswith("MiniGrid-")]:
    if name.startswith(("DoorKey", "MultiRoom", "KeyCorridor")):
        gym.register(name, lambda name=name, **kwargs: OneHotTask(name, **kwargs))
