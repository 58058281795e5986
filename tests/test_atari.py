"""The PPO script's Atari protocol and sticky actions."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import record_calls, start_ppo

import ppo_cvae_surprise as ppo

GAMES = """BeamRider Breakout Gravitar KungFuMaster MontezumaRevenge Pitfall PrivateEye Riverraid
SpaceInvaders""".split()
NOOP = np.array([[0]])


def start_game(env_id="BreakoutNoFrameskip-v4", env_count=1, on_frame=None, **flags):
    envs = ppo.TrainingEnvs(ppo.Args(env_id=env_id, cuda=False, **flags), env_count, on_frame)
    envs.reset([1])
    return envs


@pytest.mark.parametrize("game", GAMES)
def test_every_game_of_the_paper_trains_on_bytes(game):
    envs, agent = start_ppo(
        env_id=f"ALE/{game}-v5", num_envs=1, update_epochs=1, perception_steps=1
    )
    rollout = ppo.collect_rollout(envs, agent, 8)
    assert rollout.obs.dtype == torch.uint8 and rollout.obs.shape == (9, 1, 84 * 84 * 4)
    assert ppo.update(agent, rollout)["curiosity/bonus"] > 0


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({"env_id": "ALE/Breakout-v5"}, 0.25),
        ({"env_id": "ale_py:ALE/Breakout-v5"}, 0.25),
        ({"env_id": "BreakoutNoFrameskip-v0"}, 0.25),
        ({"env_id": "BreakoutNoFrameskip-v4"}, 0),
        ({"env_id": "ALE/Breakout-v5", "env_kwargs": '{"repeat_action_probability": 0.1}'}, 0.1),
        ({"env_id": "ALE/Breakout-v5", "initial_format": 1}, 0),
    ],
)
def test_an_id_has_its_registered_sticky_actions(flags, expected, monkeypatch):
    options, constructor = {}, ale_py.ALEVectorInterface
    monkeypatch.setattr(
        ale_py,
        "ALEVectorInterface",
        lambda **kwargs: options.update(kwargs) or constructor(**kwargs),
    )
    start_game(**flags)
    assert options["repeat_action_probability"] == expected


def test_a_registered_action_set_is_applied_and_a_mode_is_refused(register_env):
    env_id = register_env("ale_py.env:AtariEnv", game="breakout", full_action_space=True)
    assert start_game(env_id).env.action_space.nvec.tolist() == [18]
    with pytest.raises(ppo.RunError, match="mode=4"):
        start_game(register_env("ale_py.env:AtariEnv", game="breakout", mode=4))


def test_a_game_of_several_lives_has_one_unclipped_score():
    envs = start_game("SpaceInvadersNoFrameskip-v4")
    raw_rewards, step = [], envs.env.games.step

    def step_and_record(action):
        outputs = step(action)
        raw_rewards.append(outputs[1][0])
        return outputs

    envs.env.games.step = step_and_record
    for _ in range(2):  # the second game's counts must start from zero
        rewards, termination_count, results = [], 0, {}
        raw_rewards.clear()
        while not results:
            action = (1, 4, 5)[len(rewards) // 20 % 3]
            reward, terminated, valid, results = envs.step(np.array([[action]]))
            assert valid[0]
            rewards.append(reward[0])
            termination_count += terminated[0]
        assert results[0][:2] == (sum(raw_rewards), len(raw_rewards))
        assert sum(raw_rewards) > 5 * sum(rewards) > 0
        assert rewards == np.sign(raw_rewards).tolist() and termination_count == 3
        assert [x[0] for x in envs.step(NOOP)[:3]] == [0, False, False]


def test_breakout_is_served_at_each_start_and_after_each_lost_life():
    envs = start_game()
    steps = [envs.step(NOOP) for _ in range(600)]
    assert sum(bool(results) for *_, results in steps) >= 2


def test_the_first_serve_differs_between_seeds():
    envs = start_game(env_count=12)
    for _ in range(6):
        envs.step(np.zeros((12, 1), int))
    assert len(envs.obs.unique(dim=0)) >= 3


def test_the_recorded_frames_show_the_game_being_played():
    frames = []
    envs = start_game("ALE/SpaceInvaders-v5", on_frame=frames.append)
    for action in np.random.default_rng(0).integers(6, size=(140, 1, 1)):
        envs.step(action)
    gray = torch.tensor(np.array(frames)).float() @ torch.tensor([0.299, 0.587, 0.114])
    observed = envs.obs.view(84, 84, 4)[..., -1]
    errors = (torch.nn.functional.adaptive_avg_pool2d(gray, 84) - observed).abs().mean((1, 2))
    assert errors.argmin() == 139 and errors[-1] < 3


def test_sticky_actions_hold_the_last_action_for_two_steps(register_env):
    env_id = register_env(length=-1, actions=gym.spaces.Discrete(3000))
    envs = start_game(env_id, sticky_actions=0.25)
    calls = record_calls(envs.vector_env, "step")
    for action in range(3000):
        envs.step(np.array([[action]]))
    executed, repeats = np.unique(np.ravel(calls), return_counts=True)
    assert 1 - len(executed) / 3000 == pytest.approx(0.4, abs=0.03)
    assert set(repeats[:-1] % 2) == {1}


def test_no_action_sticks_across_episodes(register_env):
    envs = start_game(register_env(length=2, actions=gym.spaces.Discrete(9)), sticky_actions=1)
    for action in range(9):
        envs.step(np.array([[action]]))
    assert envs.env.unwrapped.actions == [0, 0, 3, 3, 6, 6]
