"""Kill each script at random moments, let it finish, and check that TensorBoard reads one curve.

python experiments/kills.py
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[1]
STAGES = "--env-id DuckMaze/T-v0 DuckMaze/DoubleT-v0 --total-episodes 40 110"
MAZE = f"sac_vrnn_curiosity.py --traps {STAGES}"
PPO = "ppo_cvae_surprise.py --env-id CartPole-v1 --total-timesteps 102400"


def start_run(command: str, run_directory: Path) -> subprocess.Popen:
    arguments = [
        sys.executable,
        *command.split(),
        "--run-dir",
        str(run_directory),
        "--checkpoint-every",
        "0.15",
    ]
    return subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def finish_run(command: str, run_directory: Path) -> dict[str, list[tuple[int, float]]]:
    assert start_run(command, run_directory).wait() == 0, "the run did not finish"
    log = EventAccumulator(str(run_directory), {"scalars": 0}).Reload()
    return {
        tag: [(x.step, x.value) for x in log.Scalars(tag)]
        for tag in set(log.Tags()["scalars"]) - {"charts/SPS"}
    }


def kill_repeatedly(command: str, run_directory: Path, kill_count: int) -> None:
    """Each kill comes up to a second after the process has opened its log."""
    for _ in range(kill_count):
        process, log_count = (
            start_run(command, run_directory),
            len(list(run_directory.glob("events*"))),
        )
        while len(list(run_directory.glob("events*"))) == log_count and process.poll() is None:
            time.sleep(0.01)
        time.sleep(random.random())
        assert process.poll() is None, "the run ended before it could be killed"
        process.kill()
        process.wait()


def main(kills: int = 30, seed: int = 1) -> None:
    random.seed(seed)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        kill_repeatedly(MAZE, root / "killed", kills)
        assert finish_run(MAZE, root / "killed") == finish_run(MAZE, root / "whole")
        print(f"maze: after {kills} kills, every scalar equals the uninterrupted run's")

        kill_repeatedly(PPO, root / "ppo", kills)
        log = finish_run(PPO, root / "ppo")
        assert [step for step, _ in log["losses/value_loss"]] == list(range(1024, 102401, 1024))
        assert all([step for step, _ in points] == sorted(dict(points)) for points in log.values())
        print(
            f"PPO: after {kills} kills, each rollout is logged once and every curve runs forwards"
        )


if __name__ == "__main__":
    tyro.cli(main)
