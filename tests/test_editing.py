"""Edits that researchers make, applied to copies of the real scripts."""

import importlib.util
import re
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pydantic
import pytest
import rnd_bonus
import torch
from conftest import both_scripts, make_argv, read_scalars, run_script, wait_for_next_second
from torch.testing import assert_close

import plot_results
import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

NEW_BONUS = """
class ForwardError(Bonus):
    def __init__(self, env, args):
        super().__init__(env, args)
        self.network = nn.LazyLinear(env.obs_size)
        self.call_count = nn.Buffer(torch.zeros(()))

    def forward(self, batch):
        self.call_count += self.training
        prediction = self.network(torch.cat([batch.obs, batch.action.flatten(1)], -1))
        error = (prediction - batch.next_obs).square().mean(-1)
        return BonusOutput(error, error, {"curiosity/new_error": error})


BONUSES = {"new": ForwardError,"""


@pytest.fixture
def import_copy(tmp_path, monkeypatch):
    """Imports a script as edited_copy.py, after applying each (old, new) replacement."""

    def import_edited(script, *replacements):
        source = Path(script.__file__).read_text("utf-8")
        for old, new in replacements:
            assert source.count(old) == 1
            source = source.replace(old, new)
        path = tmp_path / "edited_copy.py"
        path.write_text(source, "utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return import_edited


@both_scripts
def test_a_new_bonus_is_trained_logged_saved_and_resumed(script, import_copy, tmp_path):
    edited = import_copy(script, ("\nBONUSES = {", NEW_BONUS))
    directory = tmp_path / "run"
    first = run_script(edited, [*make_argv(edited, 1, directory), "--curiosity", "new"])
    assert_close(edited.load_agent(directory).bonus.state_dict(), first.bonus.state_dict())
    log = read_scalars(directory)
    assert log["curiosity/new_error"][0][1] == pytest.approx(log["curiosity/bonus"][0][1], rel=0.2)
    second = run_script(edited, make_argv(edited, 2, directory))
    assert second.bonus.call_count == 2 * first.bonus.call_count > 0
    assert not torch.equal(first.bonus.network.weight, second.bonus.network.weight)
    assert second.optimizers["bonus"].state[second.bonus.network.weight]["step"] == (
        second.bonus.call_count
    )


@both_scripts
def test_a_bonus_with_parameters_and_no_loss_is_refused(script, import_copy, tmp_path):
    edited = import_copy(
        script, ("\nBONUSES = {", NEW_BONUS.replace("error, error,", "error, None,"))
    )
    with pytest.raises(edited.RunError, match="a bonus with parameters must return"):
        run_script(edited, [*make_argv(edited, 1, tmp_path / "run"), "--curiosity", "new"])


def test_the_rnd_example_prefers_a_novel_observation(tmp_path, monkeypatch):
    monkeypatch.setitem(ppo.BONUSES, "rnd", rnd_bonus.RND)
    argv = [*make_argv(ppo, 8, tmp_path, "FrozenLake-v1"), "--curiosity", "rnd"]
    agent = run_script(ppo, argv)
    start_and_goal = torch.eye(16)[[0, 15]]
    bonus = agent.bonus(ppo.Transitions(start_and_goal, None, torch.ones(2))).bonus
    assert bonus[1] > 3 * bonus[0]
    assert read_scalars(tmp_path)["curiosity/reward_share"][0][1] > 0


@both_scripts
def test_a_parameter_without_an_optimizer_is_refused(script, import_copy, tmp_path):
    line = "        self.bonus = BONUSES["
    edited = import_copy(script, (line, f"        self.extra = nn.Linear(2, 2)\n{line}"))
    with pytest.raises(edited.RunError, match="extra.weight is in 0 of Agent.optimizers"):
        run_script(edited, make_argv(edited, 1, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_a_parameter_in_two_optimizers_is_refused(import_copy, tmp_path):
    line = "        self.bonus = BONUSES[args.curiosity](env, args)\n"
    edited = import_copy(ppo, (line, f"{line}        self.bonus.shared = self.policy.critic\n"))
    with pytest.raises(edited.RunError, match="critic.0.weight is in 2 of"):
        run_script(edited, make_argv(edited, 1, tmp_path / "run"))


@pytest.mark.parametrize(
    "script, env_id, old, new",
    [
        (
            ppo,
            "ALE/Breakout-v5",
            "[nn.LazyConv2d(*layer), ",
            "[nn.LazyConv2d(*layer, padding=1, bias=False), nn.LazyBatchNorm2d(), ",
        ),
        (ppo, "CartPole-v1", "make_mlp(128)]", "make_mlp(40).append(nn.BatchNorm1d(40))]"),
        (
            sac,
            "DuckMaze/T-v0",
            "[nn.Flatten(), make_mlp(64, size)]",
            "[nn.Flatten(), nn.LazyLinear(50), nn.BatchNorm1d(50)]",
        ),
    ],
)
def test_another_encoder_trains_and_reloads(script, env_id, old, new, import_copy, tmp_path):
    edited = import_copy(script, (old, new))
    agent = run_script(edited, make_argv(edited, 1, tmp_path / "run", env_id))
    weights = edited.load_agent(tmp_path / "run").state_dict()
    assert_close(weights, agent.state_dict())
    batch_counts = [weights[name] for name in weights if name.endswith("num_batches_tracked")]
    assert 1 < max(batch_counts) <= 17  # only updates count, and one call that infers sizes


@both_scripts
def test_resuming_with_other_shapes_names_the_first_mismatch(script, import_copy, tmp_path):
    run_script(script, make_argv(script, 1, tmp_path / "run"))
    edit = ("LazyLinear(512)", "LazyLinear(99)") if script is ppo else ("(64, size)", "(64, 99)")
    edited = import_copy(script, edit)
    with pytest.raises(edited.RunError, match=r"^[^\n]*size mismatch for \S+weight[^\n]*99[^\n]*$"):
        run_script(edited, ["--run-dir", str(tmp_path / "run")])


@both_scripts
@pytest.mark.parametrize("flags", [{"curiosity": "ICM"}, {"curiosty": "none"}, {"gamma": 2}])
def test_invalid_args_are_refused_from_python(script, flags):
    with pytest.raises((script.RunError, pydantic.ValidationError), match=next(iter(flags))):
        script.Args(**flags)


@both_scripts
def test_an_edited_copy_is_another_experiment(script, import_copy, tmp_path, capsys):
    edited = import_copy(script, ("\nBONUSES = {", "\n# edited\nBONUSES = {"))
    assert edited.Args().exp_name == "edited_copy"
    for seed, module in enumerate([script, edited]):
        directory = tmp_path / "runs" / str(seed)
        run_script(module, [*make_argv(module, 1, directory), f"--seed={seed}", "--exp-name=same"])
        (source,) = directory.glob(f"source-*-{Path(module.__file__).name}")
        assert source.read_text("utf-8") == Path(module.__file__).read_text("utf-8")
    runs = plot_results.load_runs((tmp_path / "runs",))
    (groups,) = plot_results.group_runs(runs, plot_results.Args()).values()
    assert len(groups) == 2

    capsys.readouterr()
    run_script(edited, ["--run-dir", str(tmp_path / "runs/0")])
    output = capsys.readouterr().out
    assert f"Other source code ({runs[0].config['source_hash']})" in output
    assert "return" not in output
    wait_for_next_second()
    run_script(edited, make_argv(edited, 2, tmp_path / "runs/0"))
    (resumed,) = plot_results.load_runs((tmp_path / "runs/0",))
    assert resumed.config["source_hash"] == "+".join(run.config["source_hash"] for run in runs)


@pytest.mark.parametrize(
    "script, env_id, shape",
    [
        (sac, "DuckMaze/T-v0", (320, 640)),
        (ppo, "DuckMaze/T-v0", (320, 640)),
        (ppo, "ALE/SpaceInvaders-v5", (210, 160)),
    ],
)
def test_capture_video_on_a_finished_run_only_records(script, env_id, shape, tmp_path):
    run_script(script, [*make_argv(script, 1, tmp_path, env_id), "--max-episode-steps", "3"])
    checkpoint = (tmp_path / "checkpoint.pt").read_bytes()
    run_script(script, ["--run-dir", str(tmp_path), "--capture-video"])
    frames = np.array(list(iio.imiter(tmp_path / "video.mp4")))
    assert frames.shape[1:3] == shape and len(frames) >= 3
    assert np.ptp(frames, axis=-1).max() > 50  # in color
    assert (tmp_path / "checkpoint.pt").read_bytes() == checkpoint


@both_scripts
def test_a_loaded_agent_plays_like_the_trained_one(script, tmp_path):
    results = []
    for agent in run_script(script, make_argv(script, 2, tmp_path)), script.load_agent(tmp_path):
        torch.manual_seed(0)
        results.append(script.play_episode(agent))
    assert results[0] == results[1] and re.match(r'{"layout"', results[0].route)
