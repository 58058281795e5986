"""Play either script's checkpoint without learning, print its scores, and optionally record it.

python experiments/play.py RUN_DIR --video duck.gif
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pydantic
import torch
import tyro

import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac


def load_run(run_dir: Path) -> tuple[Any, Any]:
    """Return the run's script and agent. A SAC agent's only stage is the one that it reached."""
    try:
        checkpoint = ppo.load_checkpoint(run_dir)
    except ppo.RunError as error:
        if not isinstance(error.__cause__, pydantic.ValidationError):
            raise
        checkpoint = sac.load_checkpoint(run_dir)  # the arguments are not PPO's
    if isinstance(checkpoint["args"], ppo.Args):
        return ppo, ppo.load_agent(run_dir)
    agent = sac.load_agent(run_dir)
    stage = np.searchsorted(np.cumsum(agent.args.total_episodes[:-1]), checkpoint["done"])
    agent.args = replace(agent.args, env_id=(agent.args.env_id[stage],), total_episodes=(1,))
    return sac, agent


def open_video(exit_stack: ExitStack, path: Path, frame_rate: int) -> Callable:
    options: Any = {
        ".gif": {"duration": 1000 / frame_rate, "loop": 0},
        ".mp4": {"fps": frame_rate, "macro_block_size": 2},
    }
    if path.suffix.lower() not in options or not path.parent.is_dir():
        raise sac.RunError(f"--video must be a .mp4 or .gif in an existing directory, not {path}")
    writer: Any = exit_stack.enter_context(imageio.get_writer(path, **options[path.suffix.lower()]))
    return writer.append_data


def play_run(
    run_dir: Path, /, episodes: int = 10, seed: int = 1, video: Path | None = None
) -> list[float]:
    """Play a run directory of either script. Actions are sampled, as in training.

    Args:
        episodes: episodes, or whole Atari games
        seed: the seed of all randomness
        video: a .mp4 or .gif file to record them to
    """
    if episodes < 1:
        raise sac.RunError(f"--episodes must be at least 1, not {episodes}")
    torch.set_num_threads(1)
    script, agent = load_run(run_dir)
    torch.manual_seed(seed)
    scores = []
    with ExitStack() as exit_stack:
        frame_rate = script.get_frame_rate(agent.args)
        on_frame = open_video(exit_stack, video, frame_rate) if video else None
        for number in range(1, episodes + 1):
            score, length, success, *_ = script.play_episode(agent, on_frame)
            outcome = "" if success is None else f", success {bool(success)}"
            print(f"episode {number}: score {score:.2f} in {length} steps{outcome}")
            scores.append(score)
    print(f"mean score {np.mean(scores):.2f} over {episodes} episodes")
    return scores


def run_cli(function: Callable) -> None:
    """Call `function` with the command line's arguments, and print our errors in one line."""
    try:
        tyro.cli(function)
    except (ppo.RunError, sac.RunError, gym.error.DependencyNotInstalled) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run_cli(play_run)
