"""Run directories of format 1 open, act as recorded, continue and plot."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_scalars, record_calls, run_script
from torch.testing import assert_close

import plot_results
import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

SCRIPTS = {"sac_maze": sac, "sac_vector": sac, "ppo_cvae": ppo, "ppo_icm": ppo}


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "data/format1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["sac_maze", "sac_vector"])
def test_sac_gives_the_recorded_actions_and_q_values(name):
    expected, agent = torch.load(f"{name}.pt"), sac.load_agent(name)
    torch.manual_seed(0)
    hidden, action = torch.zeros(1, 32), torch.zeros_like(expected["actions"][:1])
    for obs, expected_action in zip(expected["obs"], expected["actions"], strict=True):
        hidden, action = agent.act(hidden, action, obs[None])
        assert_close(action[0], expected_action)
    batch = sac.Batch([agent.replay[-1]], [1])
    q_values = [critic(batch, batch.action)[0] for critic in [*agent.critics, *agent.targets]]
    assert_close(torch.stack(q_values), expected["q"])
    torch.manual_seed(0)
    assert_close(agent.model(batch)[1:], (expected["kl"], expected["error"]))


@pytest.mark.parametrize("name", ["ppo_cvae", "ppo_icm"])
def test_ppo_gives_the_recorded_observations_policy_and_bonus(name):
    expected, agent = torch.load(f"{name}.pt"), ppo.load_agent(name)
    env = ppo.make_env(agent.args)
    calls = record_calls(env.unwrapped, "step")
    obs = [env.reset(seed=0)[0]] + [env.step([index])[0] for index in expected["actions"].tolist()]
    assert_close(torch.tensor(np.array(calls))[:, 0], expected["env_actions"])
    assert_close(torch.tensor(np.array(obs)), expected["obs"], atol=1e-3, rtol=0)

    ppo.update_normalizers(
        agent, ppo.Rollout(expected["obs"][None] + 5, *[None] * 7)
    )  # they must stay frozen
    logits, values = agent.policy(expected["obs"])
    assert_close(logits[:, 0].log_softmax(-1), expected["log_probs"])
    assert_close(values, expected["values"])
    action = torch.eye(agent.action_shape[1])[expected["actions"], None]
    torch.manual_seed(0)
    output = agent.bonus(ppo.Transitions(expected["obs"], action, torch.ones(5)))
    assert_close(output.bonus, expected["bonus"], atol=1e-4, rtol=1e-4)


def test_an_atari_checkpoint_of_the_recorded_shapes_loads_and_continues():
    torch.manual_seed(0)
    checkpoint = json.loads(Path("ppo_atari.json").read_text())
    weights = {key: 0.01 * torch.rand(shape) for key, shape in checkpoint["agent"].items()}
    for name, shapes in checkpoint["optimizers"].items():
        checkpoint["optimizers"][name] = {
            index: {
                "step": torch.tensor(100.0),
                "exp_avg": torch.zeros(shape),
                "exp_avg_sq": torch.ones(shape),
            }
            for index, shape in enumerate(shapes)
        }
    Path("atari").mkdir()
    checkpoint |= {"agent": weights, "rng": torch.get_rng_state()}
    torch.save(checkpoint, "atari/checkpoint.pt")

    loaded = ppo.load_agent("atari")
    assert torch.equal(loaded.policy.torso[1].weight, weights["policy.torso.1.0.weight"])
    assert torch.equal(loaded.bonus.decoder[2].bias, weights["perception.dynamics.decoder.2.bias"])
    frames = 255 * torch.rand(2, 84, 84, 4)
    expected = (frames - weights["perception.standardise.mean"]).flatten(1)
    actual = loaded.bonus.encoder[0].normalizer(frames.flatten(1))
    assert_close(actual, expected / weights["perception.standardise.std"], atol=0, rtol=1e-4)
    agent = run_script(ppo, "--run-dir atari --total-timesteps 64".split())
    for optimizer in agent.optimizers.values():
        assert {state["step"].item() for state in optimizer.state.values()} == {116}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_original_command_extends_the_run_and_it_plots(name, monkeypatch):
    script, before = SCRIPTS[name], read_scalars(name)["charts/episodic_return"]
    flags = torch.load(f"{name}.pt")["flags"]
    flags = flags.replace("2 2", "2 3").replace("episodes 3", "episodes 4").replace("128", "256")
    agent = run_script(script, [*flags.split(), "--run-dir", name])
    after = read_scalars(name)["charts/episodic_return"]
    assert after[: len(before)] == before and len(after) > len(before)
    assert script.load_checkpoint(name)["format"] == 2 and not agent.args.anneal_bonus
    assert_close(script.load_agent(name).state_dict(), agent.cpu().state_dict())
    monkeypatch.setattr(sys, "argv", ["plot_results.py", "table", name, "--out", "table.csv"])
    plot_results.main()
    assert Path("table.csv").read_text("utf-8").splitlines()[-1].split(",")[-3] == "1"
    monkeypatch.setattr(sys, "argv", ["plot_results.py", "curves", name, "--out", "curves.svg"])
    plot_results.main()
    assert "n=1" in Path("curves.svg").read_text("utf-8")


@pytest.mark.parametrize("perception_steps, expected", [(None, 32), (20, 16), (100, 32)])
def test_the_number_of_perception_updates_is_unchanged(perception_steps, expected):
    checkpoint = torch.load("ppo_icm/checkpoint.pt")
    checkpoint["args"]["perception_steps"] = perception_steps
    torch.save(checkpoint, "ppo_icm/checkpoint.pt")
    agent = run_script(ppo, "--run-dir ppo_icm --total-timesteps 192".split())
    assert next(iter(agent.optimizers["bonus"].state.values()))["step"] == 64 + expected
    assert not agent.args.norm_reward and not agent.args.anneal_bonus


def test_a_maze_that_is_now_refused_still_plays():
    checkpoint = torch.load("sac_maze/checkpoint.pt")
    checkpoint["args"]["env_kwargs"] = json.dumps({"layout": "#X#\n#S#\n###"})  # no O and no trap
    torch.save(checkpoint, "sac_maze/checkpoint.pt")
    assert sac.play_episode(sac.load_agent("sac_maze")).success == 0


def test_a_new_flag_is_compared_with_the_value_that_reproduces_the_run():
    run_script(sac, "--run-dir sac_maze --hidden-size 32".split())
    with pytest.raises(sac.RunError, match="latent_size is 32"):
        run_script(sac, "--run-dir sac_maze --latent-size 8".split())
