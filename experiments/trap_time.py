"""How often does a trained agent of either script face traps? Prints a CSV row for each run.

With traps off, the same blocks count, so the two kinds of run can be compared.

python experiments/trap_time.py runs/traps/Room-* > experiments/results/trap_time.csv
"""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from play import load_run, run_cli
from trap_bonus import TRAP_VIEW_FRACTION, compute_trap_fraction, print_rows


class TrapRecorder(gym.Wrapper):
    """Records whether each step ends facing traps, by repeating it with `traps` inverted."""

    def __init__(self, env: gym.Env, inverted_env: gym.Env) -> None:
        super().__init__(env)
        self.inverted_env = inverted_env
        self.faces_traps: list[bool] = []

    def reset(self, **kwargs: Any) -> Any:
        self.inverted_env.reset(**kwargs)
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        outputs = self.env.step(action), self.inverted_env.step(action)
        views = [torch.tensor(gym.spaces.flatten(self.observation_space, x[0])) for x in outputs]
        self.faces_traps.append(bool(compute_trap_fraction(*views) >= TRAP_VIEW_FRACTION))
        return outputs[0]

    def close(self) -> None:
        """Stay open, because play_episode closes its environment after each episode."""


def measure_run(run_dir: Path, episode_count: int) -> dict[str, object]:
    script, agent = load_run(run_dir)
    args = agent.args
    env_id = str(np.ravel(args.env_id)[0])
    if "DuckMaze/" not in env_id:
        raise script.RunError(f"{run_dir} was not trained in a duck maze")
    recorder = TrapRecorder(
        script.make_gym_env(env_id, args, render=False),
        script.make_gym_env(env_id, replace(args, traps=not args.traps), render=False),
    )
    torch.manual_seed(0)
    with patch.object(script, "make_gym_env", return_value=recorder):
        successes = [script.play_episode(agent).success for _ in range(episode_count)]
    return {
        "run": run_dir.as_posix(),
        "traps": args.traps,
        "seed": args.seed,
        "success": f"{np.mean(successes):.2f}",
        "facing_traps": f"{np.mean(recorder.faces_traps):.3f}",
    }


def measure_runs(run_dirs: list[Path], /, episodes: int = 100) -> None:
    """An agent faces traps when trap blocks fill at least a quarter of its image."""
    if episodes < 1:
        raise SystemExit(f"error: --episodes must be at least 1, not {episodes}")
    torch.set_num_threads(1)
    print_rows([measure_run(run_dir, episodes) for run_dir in run_dirs])


if __name__ == "__main__":
    run_cli(measure_runs)
