"""Both scripts on ordinary Gymnasium environments: spaces, normalization, limits and info."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import (
    CountingEnv,
    both_scripts,
    make_argv,
    read_scalars,
    run_script,
    start_ppo,
    start_sac,
)
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

FLOAT_MAX = np.finfo(np.float32).max


def make_image_space(*shape):
    return Box(0, 255, shape, np.uint8)


def get_values(run_directory, tag):
    return [value for _, value in read_scalars(run_directory)[tag]]


def make_normalizer(space):
    return ppo.ObsNormalizer(ppo.FlatEnv(CountingEnv(observations=space), None, find_images=True))


@pytest.mark.parametrize(
    "shape, to_channels_last",
    [
        ((7, 7, 3), lambda image: image),
        ((3, 20, 30), lambda image: image.transpose(1, 2, 0)),
        ((20, 7, 7), lambda image: image.transpose(1, 2, 0)),
        ((1, 7, 7), lambda image: image.transpose(1, 2, 0)),
        ((210, 160), lambda image: image[..., None]),
        ((4, 9, 8, 3), lambda image: image.transpose(1, 2, 0, 3).reshape(9, 8, 12)),
    ],
)
def test_an_image_comes_first_with_its_channels_last(shape, to_channels_last):
    space = Dict(a=Discrete(3), b=Tuple([make_image_space(*shape), Box(-1, 1, (2,))]))
    env, obs = ppo.FlatEnv(CountingEnv(observations=space), None, find_images=True), space.sample()
    image = to_channels_last(obs["b"][0])
    assert env.image_shapes == [image.shape] and env.part_sizes == [image.size, 5]
    assert env.flatten_obs(obs).tolist() == [*image.flat, *np.eye(3)[obs["a"]], *obs["b"][1]]


@both_scripts
@pytest.mark.parametrize(
    "space, image_count",
    [
        (Discrete(5, start=2), 0),
        (Box(-1, 1, ()), 0),
        (Box(-1, 1, (4, 9), np.float64), 0),  # stacked vectors
        (Tuple([Discrete(2), MultiBinary(3), MultiDiscrete([2, 3])]), 0),
        (Dict({key: Box(-np.inf, np.inf, (2,)) for key in ("observation", "desired_goal")}), 0),
        (make_image_space(7, 7, 3), 1),
        (make_image_space(3, 37, 50), 1),
        (Box(0, 1, (12, 12)), 1),
        (Dict(a=make_image_space(8, 8), b=make_image_space(9, 9, 2), c=Discrete(4)), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_observation_space_trains(script, space, image_count, register_env, tmp_path, capsys):
    agent = run_script(script, make_argv(script, 1, tmp_path, register_env(observations=space)))
    has_convolutions = any(isinstance(module, torch.nn.Conv2d) for module in agent.modules())
    assert has_convolutions == bool(image_count)
    assert len(script.make_env(agent.args).image_shapes) == image_count
    assert get_values(tmp_path, "curiosity/bonus")[0] > 0
    assert f"parameters: {sum(x.numel() for x in agent.parameters()):,}" in capsys.readouterr().out


def test_ppo_takes_a_full_size_color_frame(register_env):
    envs, agent = start_ppo(env_id=register_env(observations=make_image_space(210, 160, 3)))
    rollout = ppo.collect_rollout(envs, agent, 4)
    assert rollout.obs.dtype == torch.uint8 and ppo.update(agent, rollout)["curiosity/bonus"] > 0


@pytest.mark.parametrize("size", [7, 16, 33])
def test_sac_predicts_a_maze_image_of_any_size(size):
    _, agent = start_sac(2, env_kwargs=f'{{"image_size": {size}}}', max_episode_steps=3)
    errors = [sac.update(agent, sac.sample_batch(agent), 1) for _ in range(8)]
    assert errors[-1]["curiosity/prediction_error"] < errors[0]["curiosity/prediction_error"]
    assert agent.model.obs_out(torch.zeros(1, 64)).shape == (1, size * size * 4 + 1)


def test_a_stock_minigrid_id_trains_and_reports_the_ignored_text(tmp_path, capsys):
    run_script(ppo, make_argv(ppo, 1, tmp_path, "MiniGrid-DoorKey-8x8-v0"))
    line = capsys.readouterr().out.splitlines()[0]
    assert "images [(7, 7, 3)]" in line and "ignored ['mission']" in line


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 99))
def test_the_normalizer_holds_the_moments_of_all_its_batches(batch_sizes, seed):
    torch.manual_seed(seed)
    obs = 1000 + torch.randn(sum(batch_sizes), 51) * torch.linspace(1, 5, 51)
    normalizer = make_normalizer(Tuple([Box(0, 2000, (7, 7)), Box(-np.inf, np.inf, (2,))]))
    for batch in obs.split(batch_sizes):
        normalizer.update(batch)
    variance = obs.var(0, correction=0)
    variance[:49] = variance[:49].mean()
    assert_close(normalizer.mean, obs.mean(0))
    assert_close(normalizer.variance, variance, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("shape", [(3,), (8, 8, 3)])
@pytest.mark.parametrize("scale, offset", [(1, 1000), (1000, 0), (0.001, 0), (255, 0)])
def test_normalized_observations_are_invariant_to_scale_and_offset(shape, scale, offset):
    torch.manual_seed(0)
    obs, outputs = torch.rand(100, np.prod(shape)), []
    for inputs in obs, scale * obs + offset:
        normalizer = make_normalizer(Box(-np.inf, np.inf, shape))
        assert normalizer(inputs).abs().max() < 1e-6
        normalizer.update(inputs)
        outputs.append(normalizer(inputs))
    assert_close(*outputs, atol=2e-3, rtol=0)
    assert outputs[0].std() == pytest.approx(1, abs=0.01)


def test_stacked_vectors_are_normalized_in_each_dimension():
    obs = (torch.randn(100, 8, 17) * torch.logspace(-2, 3, 17)).flatten(1)
    normalizer = make_normalizer(Box(-np.inf, np.inf, (8, 17)))
    normalizer.update(obs)
    assert_close(normalizer(obs).std(0, correction=0), torch.ones(136), atol=1e-3, rtol=0)


def test_the_normalizer_samples_every_environment_of_a_large_rollout():
    normalizer = make_normalizer(make_image_space(84, 84))
    obs = torch.arange(8, dtype=torch.uint8)[:, None].expand(129, 8, 84 * 84)
    ppo.update_normalizers(normalizer, ppo.Rollout(obs, *[None] * 7))
    assert normalizer.mean.unique().tolist() == [3.5]


@both_scripts
def test_a_nan_from_reset_is_named(script, register_env, tmp_path):
    env_id = register_env(
        type("NanEnv", (CountingEnv, gym.Env), {"observe": lambda *_: [np.nan] * 3})
    )
    with pytest.raises(script.RunError, match="non-finite observation"):
        run_script(script, make_argv(script, 1, tmp_path, env_id))


def test_a_dimension_that_starts_to_vary_stays_bounded():
    normalizer = make_normalizer(Box(-np.inf, np.inf, (3,)))
    normalizer.update(torch.full((50, 3), 1000.1))
    assert normalizer(torch.tensor([[1000.1, 1e9, 0]])).tolist() == [[0, 10, -10]]


def test_sac_leaves_the_maze_observation_unchanged():
    _, agent = start_sac(2)
    assert torch.equal(agent.normalizer(agent.replay[0].obs), agent.replay[0].obs)


@pytest.mark.parametrize(
    "space, action_shape, expected",
    [
        (Discrete(3, start=5), (1, 3), [[5, 6, 7]]),
        (Box(-1, 1, (1,)), (1, 5), [[-1, -0.5, 0, 0.5, 1]]),
        (Box(0, 3, (), int), (1, 4), [[0, 1, 2, 3]]),
        (Box(-1, 1, (2,), np.int8), (1, 9), [[-1, 0, 1]] * 2),
        (Box(0, 4, (2, 4)), (8, 5), [[0, 1, 2, 3, 4]] * 8),
        (MultiBinary([2, 2]), (4, 2), [[0, 1]] * 4),
        (MultiDiscrete([2, 4], start=[-1, 3]), (2, 4), [[-1, 0], [3, 4, 5, 6]]),
    ],
    ids=str,
)
def test_ppo_plays_every_value_of_an_action_space(space, action_shape, expected, register_env):
    envs, agent = start_ppo(env_id=register_env(actions=space), num_envs=1)
    rollout = ppo.collect_rollout(envs, agent, 128)
    actions = np.array(envs.env.unwrapped.actions).reshape(96, -1)
    assert [np.unique(column).tolist() for column in actions.T] == expected
    assert agent.action_shape == action_shape
    maximum_entropy = np.log([len(values) for values in expected]).sum()
    assert ppo.update(agent, rollout)["losses/entropy"] == pytest.approx(maximum_entropy, rel=0.01)


def test_ppo_passes_a_hashable_discrete_action():
    envs, agent = start_ppo(env_id="FrozenLake-v1")
    assert ppo.collect_rollout(envs, agent, 4).obs.sum(-1).unique().tolist() == [1]


def test_sac_takes_a_matrix_of_actions(register_env):
    env, agent = start_sac(1, env_id=(register_env(actions=Box(0, 4, (2, 3))),))
    expected = 2 + 2 * agent.replay[0].action[:-1].view(3, 2, 3)
    assert_close(torch.tensor(np.array(env.unwrapped.actions)), expected)


@pytest.mark.parametrize(
    "script, spaces, cause",
    [
        (script, spaces, cause)
        for script in (sac, ppo)
        for spaces, cause in [
            ({"actions": Box(-np.inf, np.inf, (2,))}, "bounded Box"),
            ({"actions": Box(-FLOAT_MAX, FLOAT_MAX, (2,))}, "bounded Box"),
            ({"actions": Tuple([Discrete(2)])}, "actions must .*Tuple"),
            ({"observations": Sequence(Discrete(2))}, "observations must .*Sequence"),
        ]
    ]
    + [
        (sac, {"actions": Box(0, 3, (1,), int)}, "Box of floats"),
        (sac, {"actions": Discrete(2)}, r"not Discrete\(2\)"),
        (ppo, {"actions": Box(0, 10**9, (1,), int)}, "integer Box"),
    ],
)
def test_an_unsupported_space_is_refused(script, spaces, cause, register_env, tmp_path):
    with pytest.raises(script.RunError, match=cause):
        run_script(script, make_argv(script, 1, tmp_path / "run", register_env(**spaces)))
    assert not any(tmp_path.iterdir())


@both_scripts
@pytest.mark.parametrize("reward", [np.array([2.0]), np.float16(2), np.array(2), 2])
def test_any_scalar_reward_is_a_float(script, reward, register_env, tmp_path):
    run_script(script, make_argv(script, 1, tmp_path, register_env(reward=reward)))
    assert set(get_values(tmp_path, "charts/episodic_return")) == {6}


@both_scripts
@pytest.mark.parametrize(
    "infos, expected",
    [
        ([{"exit": "door", "route": [1], "is_success": None}, {"exit": 1.5, "route": {}}], []),
        ([{"success": np.True_}, {"success": 0.0}], [1, 0, 1, 0]),
        ([{"is_success": np.array([1.0]), "success": 0}, {"is_success": False}], [1, 0, 1, 0]),
        ([{}, {"is_success": True}, {}, {"is_success": None}], [0, 1, 0, 0]),
    ],
)
def test_success_is_read_from_info_and_a_gap_is_a_failure(
    script, infos, expected, register_env, tmp_path
):
    class InfoEnv(CountingEnv):
        def step(self, action):
            return *super().step(action)[:4], infos[(self.episode - 1) % len(infos)]

    argv = make_argv(script, 4, tmp_path, register_env(InfoEnv))
    run_script(script, argv + (["--num-envs", "1", "--total-timesteps", "32"] * (script is ppo)))
    assert get_values(tmp_path, "charts/success")[:4] == expected
    assert not get_values(tmp_path, "charts/exit")


@both_scripts
def test_a_truncated_maze_episode_is_a_failure(script, tmp_path):
    run_script(script, [*make_argv(script, 6, tmp_path), "--max-episode-steps", "4"])
    exits = get_values(tmp_path, "charts/exit")
    assert -1 in exits and len(exits) == len(get_values(tmp_path, "charts/episodic_return"))
    assert get_values(tmp_path, "charts/success") == [index == 1 for index in exits]


@both_scripts
@pytest.mark.parametrize(
    "registered, flags, expected",
    [
        (20, {}, 20),
        (20, {"max_episode_steps": 50}, 50),
        (20, {"max_episode_steps": 5}, 5),
        (20, {"max_episode_steps": 50, "initial_format": 1}, 20),
        (None, {}, 30),
    ],
)
def test_the_step_limit_is_the_flag_or_else_the_registration(
    script, registered, flags, expected, register_env, monkeypatch
):
    monkeypatch.setattr(script, "DEFAULT_STEP_LIMIT", 30)
    env_id = register_env(length=-1, max_episode_steps=registered)
    start = start_sac if script is sac else start_ppo
    _, agent = start(env_id=(env_id,) if script is sac else env_id, **flags)
    assert script.play_episode(agent).length == expected


@both_scripts
def test_the_seed_controls_the_global_generators(script, register_env, tmp_path):
    class GlobalRandomEnv(CountingEnv):
        def __init__(self):
            super().__init__()
            self.offset = np.random.rand()

        def step(self, action):
            self.reward = self.offset + np.random.rand() + random.random()
            return super().step(action)

    returns = []
    for index, seed in enumerate("112"):
        argv = make_argv(script, 1, tmp_path / str(index), register_env(GlobalRandomEnv))
        run_script(script, [*argv, "--seed", seed])
        returns.append(get_values(tmp_path / str(index), "charts/episodic_return"))
    assert returns[0] == returns[1] != returns[2]


def test_nearby_seeds_share_no_environment_seed():
    vector_envs = [start_ppo(seed=seed, num_envs=8)[0].vector_env for seed in (1, 2)]
    assert len({env.np_random_seed for envs in vector_envs for env in envs.envs}) == 16


@both_scripts
def test_a_nan_reward_stops_the_run_which_can_then_continue(script, register_env, tmp_path):
    run_script(script, make_argv(script, 1, tmp_path, register_env()))
    with pytest.raises(script.RunError, match="non-finite reward"):
        run_script(script, make_argv(script, 2, tmp_path, register_env(reward=np.nan)))
    run_script(script, make_argv(script, 2, tmp_path, register_env()))
    assert script.load_checkpoint(tmp_path)["done"] == 2


@both_scripts
@pytest.mark.parametrize("method", ["__init__", "step"])
@pytest.mark.parametrize("error_type", [OSError, ValueError])
def test_an_environments_exception_propagates_and_frees_the_directory(
    script, method, error_type, register_env, tmp_path
):
    def raise_error(*_):
        raise error_type

    env_id = register_env(type("BrokenEnv", (CountingEnv, gym.Env), {method: raise_error}))
    with pytest.raises(error_type):
        run_script(script, make_argv(script, 1, tmp_path, env_id))
    run_script(script, [*make_argv(script, 1, tmp_path, "Counting-v0"), "--gamma", "0.5"])
    assert script.load_checkpoint(tmp_path)["args"].gamma == 0.5


@pytest.mark.parametrize(
    "script, flags",
    [
        (ppo, "--total-timesteps 8192 --num-steps 64"),
        (sac, '--total-episodes 120 --env-kwargs {"reward_scale":10}'),
    ],
    ids=["ppo", "sac"],
)
def test_each_agent_learns_to_reach_a_goal_from_offset_observations(script, flags, tmp_path):
    argv = ["--env-id", "reach_task:Reach-offset-v0", "--no-cuda", "--run-dir", str(tmp_path)]
    run_script(script, argv + flags.split() + ["--perception-steps", "2"] * (script is ppo))
    successes = get_values(tmp_path, "charts/success")
    assert np.mean(successes[:20]) < 0.4 and np.mean(successes[-20:]) >= 0.7
