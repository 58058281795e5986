"""The run management that both scripts carry: directories, checkpoints, signals and refusals."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import ablations
import cvae_ablations
import pytest
import torch
from conftest import both_scripts, make_argv, read_scalars, run_script, wait_for_next_second
from filelock import FileLock
from torch.testing import assert_close

import plot_results
import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

ROOT = Path(__file__).parents[1]
LOCAL_ENV = """
import pathlib, time
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

class StuckEnv(PendulumEnv):
    def step(self, action):
        pathlib.Path("stuck").touch()
        time.sleep(600)

gym.register("Local-v0", PendulumEnv, max_episode_steps=5)
gym.register("Stuck-v0", StuckEnv)
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "lock"}


def has_progress():
    return any(torch.load(path)["done"] for path in Path().glob("**/checkpoint.pt"))


def start_process(script, argv, is_ready=has_progress):
    command = [sys.executable, script.__file__, *argv, "--checkpoint-every", "0"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while not is_ready():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process


@both_scripts
def test_the_same_seed_gives_the_same_scalars_in_a_new_directory(script):
    for seed in "112":
        run_script(script, [*make_argv(script, 2), "--traps", "--seed", seed])
    first, second, other = map(read_scalars, sorted(Path("runs").iterdir()))
    assert first == second != other


def test_a_killed_maze_run_equals_an_uninterrupted_one_across_stages():
    argv = "--env-id DuckMaze/T-v0 DuckMaze/DoubleT-v0 --total-episodes 7 6 --traps".split()
    argv += ["--buffer-size", "4", "--run-dir"]
    process = start_process(sac, [*argv, "killed"])
    process.kill()
    assert process.wait() == -signal.SIGKILL
    wait_for_next_second()
    resumed, whole = run_script(sac, ["--run-dir", "killed"]), run_script(sac, [*argv, "whole"])
    assert read_scalars("killed") == read_scalars("whole")
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "script, number", [(sac, signal.SIGINT), (ppo, signal.SIGTERM), (sac, signal.SIGHUP)]
)
def test_a_signal_saves_and_prints_a_command_that_continues(script, number):
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = start_process(script, make_argv(script, 12))
    signal.signal(signal.SIGHUP, handler)
    process.send_signal(number)
    output, errors = process.communicate()
    assert process.returncode == 128 + number and "Traceback" not in errors
    wait_for_next_second()
    run_script(script, shlex.split(output.partition("To continue: ")[2])[2:])
    (directory,) = Path("runs").iterdir()
    steps = [step for step, _ in read_scalars(directory)["charts/episodic_return"]]
    assert script.load_checkpoint(directory)["done"] == 12 and steps == sorted(set(steps))


def test_a_second_interrupt_ends_a_stuck_environment():
    Path("local_env.py").write_text(LOCAL_ENV)
    process = start_process(sac, ["--env-id", "local_env:Stuck-v0"], Path("stuck").exists)
    process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == -signal.SIGINT


def test_a_closed_pipe_does_not_stop_the_run():
    process = start_process(sac, make_argv(sac, 3, "run"), is_ready=lambda: True)
    process.stdout.close()
    assert process.wait() == 0 and sac.load_checkpoint("run")["done"] == 3


@both_scripts
def test_tracking_ends_cleanly_after_an_interrupt(script, monkeypatch):
    wandb, update = mock.MagicMock(), script.update
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(script, "find_spec", lambda _: True)
    monkeypatch.setattr(
        script, "update", lambda *x, **y: signal.raise_signal(signal.SIGINT) or update(*x, **y)
    )
    flags = "--track --wandb-entity team --wandb-project-name mazes".split()
    with pytest.raises(KeyboardInterrupt):
        run_script(script, make_argv(script, 3) + flags)
    assert wandb.init.call_args.args == ("team", "mazes")
    assert wandb.init.return_value.__exit__.call_args.args[-3:] == (None, None, None)


@both_scripts
def test_a_finished_run_is_restored_whole_and_can_be_extended(script, tmp_path):
    trained = run_script(script, [*make_argv(script, 2, tmp_path), "--traps", "--gamma", "0.5"])
    files, log = read_files(tmp_path), read_scalars(tmp_path)["charts/episodic_return"]
    restored = run_script(script, ["--run-dir", str(tmp_path)])
    assert restored.args == trained.args and read_files(tmp_path) == files
    assert_close(restored.state_dict(), trained.state_dict(), atol=0, rtol=0)
    for name, optimizer in restored.optimizers.items():
        expected = trained.optimizers[name].state_dict()["state"]
        assert_close(optimizer.state_dict()["state"], expected, atol=0, rtol=0)
    wait_for_next_second()
    run_script(script, [*make_argv(script, 4, tmp_path), "--no-torch-deterministic"])
    longer = read_scalars(tmp_path)["charts/episodic_return"]
    assert longer[: len(log)] == log and len(longer) > len(log)


@both_scripts
def test_an_extension_abandoned_before_any_step_changes_nothing(script, tmp_path, monkeypatch):
    run_script(script, make_argv(script, 1, tmp_path))
    files = read_files(tmp_path)
    monkeypatch.setattr(script, "update", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        run_script(script, make_argv(script, 9, tmp_path))
    assert read_files(tmp_path) == files


@both_scripts
def test_the_hyperparameter_table_round_trips(script, tmp_path):
    layout = '{"layout": "\r\n  #o#\r\n  #s#\r\n  ###"}'
    run_script(script, [*make_argv(script, 1), "--exp-name", "../é|$x", "--env-kwargs", layout])
    (run,) = plot_results.load_runs((tmp_path / "runs",))
    assert run.directory.parent == tmp_path / "runs" and run.config["exp_name"] == "../é|$x"
    assert plot_results.is_finished(run) and "#O#" in str(run.routes)
    (event_file,) = run.directory.glob("events*")
    assert f"|torch|{version('torch')}|".encode() in event_file.read_bytes()


@both_scripts
@pytest.mark.parametrize(
    "fault", ["settings", "lock", "truncated", "corrupted", "format", "missing", "full", "nan"]
)
def test_a_fault_stops_the_run_names_its_cause_and_loses_nothing(
    script, fault, tmp_path, monkeypatch
):
    run_script(script, make_argv(script, 1, tmp_path))
    argv, lock = make_argv(script, 2, tmp_path), FileLock(tmp_path / "lock")
    path, cause = tmp_path / "checkpoint.pt", "cannot load .*checkpoint.pt"
    data = path.read_bytes()
    match fault:
        case "settings":
            argv, cause = [*argv, "--gamma", "0.5", "--seed", "2"], "gamma is 0.99?, seed is 1"
        case "lock":
            lock.acquire()
            cause = "another process"
        case "truncated":
            path.write_bytes(data[:-100])
        case "corrupted":
            path.write_bytes(data[:200_000] + b"\1" * 1000 + data[201_000:])
        case "format":
            torch.save({"format": 99}, path)
            cause = "format 99"
        case "missing":
            path.unlink()
            cause = "logs but no checkpoint"
        case "full":
            monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left")))
            cause = "No space left"
        case "nan":
            monkeypatch.setattr(script, "kl_divergence", lambda q, _: q.mean * torch.nan)
            cause = "non-finite .*kl"
    before = read_files(tmp_path)
    with pytest.raises(script.RunError, match=cause):
        run_script(script, argv)
    after = read_files(tmp_path)
    assert before.items() <= after.items()
    assert all("tfevents" in name for name in after.keys() - before.keys())


COMMON_MISTAKES = [
    ("--env-id Nothing-v0", "Nothing.* doesn't exist"),
    ("--env-id DuckMaze/BiassedT-v0", "Did you mean: `BiasedT`"),
    ("--env-id no_such_package:Thing-v0", "No module named 'no_such_package'"),
    ("--env-id Pendulum-v1 --traps", "for the DuckMaze/ ids"),
    ("--curiosity constnat", "one of .*constant, none"),
    ("--gamma 1.5", "--gamma 1.5: .* less than or equal to 1"),
    ("--learning-rate nan", "--learning-rate nan: .* finite"),
    ("--env-kwargs {traps}", "not a JSON object"),
    ("--env-kwargs [1]", "not a JSON object"),
    ('--env-id Pendulum-v1 --env-kwargs {"colour":1}', "colour"),
    ('--env-id DuckMaze/T-v0 --env-kwargs {"layout":"SS"}', "one start"),
    ("--env-id Counting-v0 --capture-video", "rgb_array"),
    (f"--env-id Counting-v0 --run-dir {__file__}", "cannot open"),
    ("--track", "pip install wandb"),
]


@pytest.mark.parametrize(
    "script, mistake, cause",
    [(script, *mistake) for script in (sac, ppo) for mistake in COMMON_MISTAKES]
    + [
        (sac, "--env-id DuckMaze/T-v0 DuckMaze/DoubleT-v0", "one number for each stage"),
        (sac, "--env-id DuckMaze/T-v0 Pendulum-v1 --total-episodes 1 1", "do not match"),
        (sac, "--total-episodes 0", "--total-episodes 0"),
        (sac, "--buffer-size 1e10 --total-episodes 1e10", "--buffer-size 10000000000"),
        (ppo, "--env-id ALE/Breakout", "in full"),
        (ppo, '--env-kwargs {"noop_max":"3"}', "noop_max='3'"),
        (ppo, '--env-kwargs {"noop_max":-1}', "noop_max=-1"),
        (ppo, '--env-kwargs {"noop_max":2.5}', "noop_max=2.5"),
        (ppo, '--env-kwargs {"repeat_action_probability":25}', "probability=25"),
        (ppo, '--env-kwargs {"difficulty":1}', "difficulty=1"),
        (ppo, "--mirrored", "for the DuckMaze/ ids"),
        (ppo, "--num-envs 1 --num-steps 4", "minibatch needs two"),
        (ppo, "--total-timesteps 100", "--total-timesteps must .*1024"),
        (ppo, "--perception-steps 2000", "--perception-steps must .*1024"),
        (ppo, "--num-envs 1e8 --total-timesteps 1e12 --env-id CartPole-v1", "--num-envs 100000000"),
        (ppo, "--num-steps 1e8 --total-timesteps 1e12", "--num-steps 100000000"),
        (ppo, "--num-samples 1e9", "--num-samples 1000000000"),
    ],
)
def test_a_mistake_gets_one_message_and_no_directory(script, mistake, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "find_spec", lambda _: None)
    with pytest.raises(script.RunError, match=cause):
        run_script(script, mistake.split())
    assert not any(tmp_path.iterdir())


@both_scripts
def test_a_failed_start_is_repeated_by_run_dir_alone_or_replaced_by_new_flags(script, monkeypatch):
    monkeypatch.setattr(script, "update", mock.Mock(side_effect=MemoryError))
    argv = [*make_argv(script, 1, "run"), "--traps"]
    with pytest.raises(MemoryError):
        run_script(script, argv)
    assert script.parse_args(["--run-dir", "run"]) == script.parse_args(argv)
    assert not script.parse_args(make_argv(script, 1, "run", "Pendulum-v1")).traps


@both_scripts
def test_a_missing_renderer_is_refused_before_training(script, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(script.RunError, match="cannot render: pygame"):
        run_script(script, [*make_argv(script, 1, env_id="Pendulum-v1"), "--capture-video"])
    assert not any(tmp_path.iterdir())


def test_integer_flags_take_exponents_and_text_stays_text():
    args = ppo.parse_args("--total-timesteps 1.5e6 --exp-name 1e6".split())
    assert (args.total_timesteps, args.exp_name) == (1_500_000, "1e6")
    assert sac.parse_args(["--total-episodes", "1E3"]).total_episodes == (1000,)
    with pytest.raises(SystemExit):
        ppo.parse_args(["--num-envs", "1.5"])


def test_help_is_grouped_and_prints_on_a_cp1252_console():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, sac.__file__, "--help"], env=environment)
    groups = re.findall(rb"(\w+) options", output)
    assert groups == [b"curiosity", b"environment", b"algorithm", b"run"]


@both_scripts
def test_a_copy_runs_alone_without_pybullet_on_a_local_environment(script):
    Path("copies").mkdir()
    shutil.copy(script.__file__, "copies/my_agent.py")
    Path("copies/pybullet.py").write_text("raise ImportError")
    Path("local_env.py").write_text(LOCAL_ENV)
    argv = make_argv(script, 1, env_id="local_env:Local-v0")
    output = subprocess.check_output([sys.executable, "copies/my_agent.py", *argv], text=True)
    assert "Logs: runs/local_env-Local-v0__my_agent__1__" in output


@both_scripts
def test_main_prints_our_errors_in_one_line(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--env-id", "Nothing-v0"])
    with pytest.raises(SystemExit, match="^error: cannot make Nothing-v0[^\n]*$"):
        script.main()


def test_both_scripts_end_with_the_same_code():
    first, second = (Path(script.__file__).read_text("utf-8") for script in (sac, ppo))
    marker = "From here on, both scripts are identical."
    assert first.split(marker)[1] == second.split(marker)[1]


def test_the_inline_dependencies_match_the_imports_and_the_requirements():
    declared = set()
    for script in sac, ppo, plot_results:
        source = Path(script.__file__).read_text("utf-8")
        header = re.search(r"# /// script(.*?)# ///", source, re.DOTALL)[1]
        inline = set(re.findall(r'"([a-z][^"]*)"', header))
        imported = set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE))
        packages = {re.match(r"[\w-]+", name)[0].replace("-", "_") for name in inline}
        assert imported - sys.stdlib_module_names <= packages
        assert '">=3.14,<3.15"' in header
        declared |= inline
    (maze_only,) = set((ROOT / "requirements.txt").read_text().split()) ^ declared
    assert maze_only.startswith("pybullet")


@pytest.mark.parametrize(
    "study", sorted((ROOT / "experiments/studies").glob("*.txt")), ids=lambda path: path.stem
)
def test_a_study_has_valid_commands_with_distinct_directories(study):
    commands = [shlex.split(line) for line in study.read_text().splitlines()]
    assert len({words[words.index("--run-dir") + 1] for words in commands}) == len(commands)
    for _, path, *argv in commands[::7]:
        name = Path(path).stem
        if name.endswith("ablations"):
            assert argv.pop(0) in [*ablations.PATCHES, *cvae_ablations.NAMES]
        script = sac if name in ("sac_vrnn_curiosity", "ablations") else ppo
        with mock.patch.dict(ppo.BONUSES, rnd=None):
            assert script.parse_args(argv).run_dir.startswith("runs/")
