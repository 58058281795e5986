"""Both scripts on a CUDA device. Skipped without one."""

from dataclasses import replace

import gymnasium as gym
import pytest
import torch
from conftest import both_scripts, read_scalars, wait_for_next_second
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SMALL_PPO = {"num_envs": 4, "num_steps": 32, "total_timesteps": 384, "max_episode_steps": 20}


@pytest.fixture
def graphs_only(monkeypatch):
    """Makes compile=True capture CUDA graphs without torch.compile, which changes the rounding."""
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)


def flatten_parameters(agent):
    return parameters_to_vector(parameter.flatten().cpu() for parameter in agent.parameters())


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"curiosity": "icm", "bfloat16": False},
        {"env_id": "CartPole-v1", "num_minibatches": 3, "perception_steps": 5},  # unequal shapes
    ],
)
def test_graphed_training_equals_eager_training(flags, tmp_path, graphs_only):
    args = ppo.Args(**SMALL_PPO | flags)
    graphed = ppo.train(replace(args, run_dir=str(tmp_path / "graphed"), compile=True))
    eager = ppo.train(replace(args, run_dir=str(tmp_path / "eager")))
    functions = {function for function, _ in graphed.cuda_graphs}
    assert functions == {ppo.sample_action, ppo.step_bonus, ppo.step_policy}
    assert not eager.cuda_graphs
    assert_close(flatten_parameters(graphed), flatten_parameters(eager), atol=1e-6, rtol=0)
    assert read_scalars(tmp_path / "graphed") == read_scalars(tmp_path / "eager")


def test_graphed_acting_uses_current_weights_and_new_noise(graphs_only):
    args = ppo.Args(curiosity="none", compile=True)
    envs = ppo.TrainingEnvs(args, 8)
    envs.reset([1])
    agent = ppo.Agent(envs.env, args)
    rollout = ppo.collect_rollout(envs, agent, 16)
    assert rollout.value.any() and len(rollout.action.unique(dim=0)) > 8
    torch.nn.init.zeros_(agent.policy.torso[1].weight)  # the biases start at zero
    assert not ppo.collect_rollout(envs, agent, 2).value.any()


def test_a_new_bonus_runs_its_python_code_at_every_step(tmp_path, monkeypatch, graphs_only):
    class CallCounter(ppo.Bonus):
        call_count = 0

        def forward(self, batch):
            self.call_count += 1
            return super().forward(batch)

    monkeypatch.setitem(ppo.BONUSES, "counter", CallCounter)
    agent = ppo.train(
        ppo.Args(curiosity="counter", compile=True, run_dir=str(tmp_path), **SMALL_PPO)
    )
    assert agent.bonus.call_count == 3 * 16


@both_scripts
def test_a_run_resumes_on_either_device(script, tmp_path, register_env):
    image = gym.spaces.Dict(image=gym.spaces.Box(0, 1, (8, 8, 4)), speed=gym.spaces.Box(0, 1, (1,)))
    env_id = register_env(observations=image)
    for count, cuda in enumerate([True, True, False, True], start=1):
        flags = SMALL_PPO | {"total_timesteps": 128 * count}
        if script is sac:
            flags = {"env_id": (env_id,), "total_episodes": (count,)}
        agent = script.train(script.Args(run_dir=str(tmp_path), cuda=cuda, **flags))
        assert {parameter.is_cuda for parameter in agent.parameters()} == {cuda}
        loaded = script.load_agent(tmp_path)
        assert torch.equal(flatten_parameters(loaded), flatten_parameters(agent))
        wait_for_next_second()
    optimizer = agent.optimizers["model" if script is sac else "policy"]
    assert next(iter(optimizer.state.values()))["step"] == (4 if script is sac else 4 * 16)


@both_scripts
def test_compiled_training_changes_the_weights(script, tmp_path):
    flags = SMALL_PPO
    if script is sac:
        flags = {"env_id": ("Counting-v0",), "total_episodes": (2,)}
    args = script.Args(run_dir=str(tmp_path), cuda=True, compile=True, **flags)
    trained = flatten_parameters(script.train(args))
    torch.manual_seed(args.seed)
    initial = flatten_parameters(script.Agent(script.make_env(args), args))
    assert 0 < (trained - initial).abs().max() < 0.1
