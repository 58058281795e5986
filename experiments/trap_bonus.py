"""The maze paper's central claim, measured directly: what is each bonus on a view of a trap?

Every run's forward model replays the same random walks, with traps on or off as it was trained.
Colors do not affect the physics, so all models see the same positions. Prints one row a run.

python experiments/trap_bonus.py runs/biased/EH-* > experiments/results/trap_bonus.csv
"""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from play import load_run, run_cli
from torch import Tensor

import sac_vrnn_curiosity as sac

TRAP_VIEW_FRACTION = 0.25  # the minimum fraction of trap pixels in a trap view


def compute_trap_fraction(obs_on: Tensor, obs_off: Tensor) -> Tensor:
    """Return the fraction of trap pixels, from the same flat observations with traps on and off."""
    differs = (obs_on != obs_off)[..., :-1].unflatten(-1, (-1, 4))
    return differs.any(-1).float().mean(-1)


def print_rows(rows: list[dict[str, object]]) -> None:
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def collect_random_walks(args: sac.Args, episode_count: int) -> sac.Batch:
    """Return the same walks on every call, reflected in a mirrored maze."""
    env, episodes = sac.make_env(args), []
    for seed in range(episode_count):
        actions = np.random.default_rng(seed).uniform(-1, 1, (30, 2))
        actions[:, 0] *= -1 if args.mirrored else 1
        observations = [env.reset(seed=seed)[0]]
        for action in actions:
            obs, _, terminated, truncated, _ = env.step(action)
            observations.append(obs)
            if terminated or truncated:
                break
        executed = torch.tensor(np.vstack([actions[: len(observations) - 1], [0, 0]])).float()
        zeros = torch.zeros(len(observations))
        episodes.append(sac.Episode(torch.tensor(np.array(observations)), executed, zeros, zeros))
    return sac.Batch(episodes, [1] * episode_count)


@torch.no_grad()
def measure_run(run_dir: Path, episode_count: int) -> dict[str, object]:
    _, agent = load_run(run_dir)
    args = agent.args
    off = collect_random_walks(replace(args, traps=False), episode_count)
    on = collect_random_walks(replace(args, traps=True), episode_count)
    fraction = compute_trap_fraction(on.obs, off.obs)[on.t + 1]
    batch = on if args.traps else off
    batch.obs = agent.normalizer(batch.obs)
    torch.manual_seed(0)
    transitions = sac.make_transitions(batch, *agent.model(batch))
    masks = {"trap_views": fraction >= TRAP_VIEW_FRACTION, "other_views": fraction == 0}
    row: dict[str, object] = {"run": run_dir.as_posix(), "traps": args.traps, "seed": args.seed}
    for curiosity in "hidden_state", "prediction_error":
        bonus = sac.BONUSES[curiosity](sac.make_env(args), args)(transitions).bonus
        for name, mask in masks.items():
            row[f"{curiosity}_{name}"] = round(bonus[mask].mean().item(), 3)
    return row


def measure_runs(run_dirs: list[Path], /, episodes: int = 60) -> None:
    """A trap view is one in which trap blocks fill at least a quarter of the image."""
    torch.set_num_threads(1)
    print_rows([measure_run(run_dir, episodes) for run_dir in run_dirs])


if __name__ == "__main__":
    run_cli(measure_runs)
