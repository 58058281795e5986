"""Check a CUDA device in about five minutes: the CUDA tests, speed, and 500,000 steps of Breakout.

python experiments/gpu_check.py
"""

import subprocess
import sys
import tempfile

import speed
import torch

MINIMUM_SCORE = 6  # random play scores about 1.6


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    subprocess.run(
        [sys.executable, "-m", "pytest", "tests/test_cuda.py"], cwd=speed.ROOT, check=True
    )
    speed.print_table(tuple(speed.GPU_CASES))

    with tempfile.TemporaryDirectory() as run_directory:
        flags = "--compile --num-envs 64 --total-timesteps 500000 --no-anneal-lr --run-dir".split()
        command = [sys.executable, speed.PPO, *flags, run_directory]
        subprocess.run(command, cwd=speed.ROOT, check=True)
        recent = torch.load(f"{run_directory}/checkpoint.pt", map_location="cpu")["recent"]
    score = sum(episodic_return for episodic_return, _ in recent) / len(recent)
    if score < MINIMUM_SCORE:
        sys.exit(f"error: Breakout's score is {score:.1f}, expected at least {MINIMUM_SCORE}")
    print(f"Passed: Breakout's score is {score:.1f}")


if __name__ == "__main__":
    main()
