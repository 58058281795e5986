"""Time the scripts through their command lines, on Linux or macOS. Run it on an idle machine.

python experiments/speed.py                   # every CPU case
python experiments/speed.py maze gpu          # some cases
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[1]
SAC = "sac_vrnn_curiosity.py"
PPO = "ppo_cvae_surprise.py"
AUTHORS_SPEED = '--env-kwargs {"max_speed":0.31}'  # the duck's speed in the authors' code
MINIGRID = "--env-id MiniGrid-DoorKey-8x8-v0"
CPU_CASES = {
    "maze": f"{SAC} {AUTHORS_SPEED}",
    "maze-compiled": f"{SAC} {AUTHORS_SPEED} --compile",
    "maze-default": SAC,
    "triple-t": f"{SAC} --env-id DuckMaze/TripleT-v0 --traps --total-episodes 100",
    "pendulum": f"{SAC} --env-id Pendulum-v1 --total-episodes 40",
    "breakout": f"{PPO} --no-cuda --total-timesteps 12288 --curiosity none",
    "breakout-cvae": f"{PPO} --no-cuda --total-timesteps 12288",
    "breakout-icm": f"{PPO} --no-cuda --total-timesteps 12288 --curiosity icm",
    "breakout-64": f"{PPO} --no-cuda --total-timesteps 12288 --num-envs 64",
    "cartpole": f"{PPO} --no-cuda --total-timesteps 40960 --env-id CartPole-v1 --curiosity none",
    "cartpole-cvae": f"{PPO} --no-cuda --total-timesteps 40960 --env-id CartPole-v1",
    "minigrid": f"{PPO} --no-cuda --total-timesteps 20480 {MINIGRID} --curiosity none",
    "minigrid-cvae": f"{PPO} --no-cuda --total-timesteps 20480 {MINIGRID}",
}
GPU_CASES = {
    "gpu": f"{PPO} --total-timesteps 20480",
    "gpu-compiled": f"{PPO} --total-timesteps 51200 --compile",
    "gpu-compiled-64": f"{PPO} --total-timesteps 102400 --compile --num-envs 64",
}
CASES = CPU_CASES | GPU_CASES


def measure_command(command: str) -> str:
    """Return table cells. Start-up ends with the first update; the rates cover the last 80%."""
    with tempfile.TemporaryDirectory() as run_directory:
        start_time = time.time()
        arguments = [sys.executable, *command.split(), "--run-dir", run_directory]
        process = subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        total_seconds = time.time() - start_time
        if status:
            raise subprocess.CalledProcessError(status, command)
        tag = "charts/episodic_length" if command.startswith(SAC) else "losses/value_loss"
        events = EventAccumulator(run_directory, {"scalars": 0}).Reload().Scalars(tag)
    steady = events[len(events) // 5 :]
    seconds, steps = np.ptp([(event.wall_time, event.step) for event in steady], axis=0)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{total_seconds:.1f} | {events[0].wall_time - start_time:.1f} | {steps / seconds:.0f} | "
        f"{1000 * seconds / (len(steady) - 1):.0f} | {megabytes:.0f}"
    )


def print_table(cases: tuple[str, ...] = tuple(CPU_CASES), /) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"error: no case {', '.join(unknown)}. Choose from: {', '.join(CASES)}")
    print("| Case | Whole, s | Start-up, s | Steps/s | ms an episode or rollout | Peak MB |")
    print("|---|---|---|---|---|---|")
    for name in cases:
        print(f"| `{name}` | {measure_command(CASES[name])} |", flush=True)


if __name__ == "__main__":
    tyro.cli(print_table)
