import copy
import gc
import json
import pickle
import textwrap
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pybullet
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import duck_maze_env as maze
from duck_maze_env import DuckMazeEnv

ENV_IDS = [f"DuckMaze/{name}-v0" for name in ("BiasedT", "T", "DoubleT", "TripleT", "Room")]
CORRIDOR = "#O#\n#.#\n#S#\n#X#"
DIAGONAL_GAP = "####\nOS##\n##.X\n####"  # the start cell touches a floor cell only at a corner
TRAP_AHEAD = "#?#\nOS#\n###"
SERPENTINE = "#######\n#O....#\n#####.#\n#S....#\n#######"
OPEN_ROOM = "#" * 10 + "\n#.......O#" + "\n#........#" * 6 + "\n#S.......#\n" + "#" * 10
FORWARD, STOP, TURN_LEFT, TURN_RIGHT = (0, 1), (0, -1), (-1, -1), (1, -1)

action_values = st.sampled_from([-1.0, -0.5, 0.0, 0.5, 1.0]) | st.floats(-1, 1)
action_lists = st.lists(st.tuples(action_values, action_values), min_size=30, max_size=30)
few_examples = settings(max_examples=10)


class Episode(NamedTuple):
    images: np.ndarray
    positions: np.ndarray
    rewards: list
    infos: list


def run_episode(env, actions, seed=0):
    """Reset, then step until termination or the last action. `infos` excludes the reset's."""
    obs, info = env.reset(seed=seed)
    images, positions, rewards, infos = [obs["image"]], [info["position"]], [], []
    for action in actions:
        obs, reward, terminated, truncated, info = env.step(np.float32(action))
        assert obs in env.observation_space  # also rejects NaN
        assert not truncated
        images.append(obs["image"])
        positions.append(info["position"])
        rewards.append(reward)
        infos.append(info)
        if terminated:
            break
    return Episode(np.array(images), np.array(positions), rewards, infos)


def make_corridor(length):
    return "#O#\n" + "#.#\n" * (length - 1) + "#S#\n###"


def get_outcome(info):
    return info["is_success"], info["exit"]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_registered_env_passes_check_env(env_id):
    env = gym.make(env_id, traps=True, mirrored=True)
    check_env(env.unwrapped, skip_render_check=True)


# Physics


def test_step_moves_along_line_and_arc():
    env = DuckMazeEnv(maze.TRIPLE_T, max_speed=0.8)
    env.reset()
    obs, reward, *_, info = env.step(FORWARD)
    assert info["position"] == pytest.approx((3.2, 4))
    assert obs["speed"] == pytest.approx([0.8])
    assert reward == 0
    *_, info = env.step((1, 0))  # half speed and a full right turn: a quarter circle
    radius = 0.4 / (np.pi / 2)
    assert info["position"] == pytest.approx((3.2 - radius, 4 + radius), abs=2e-3)


def test_action_is_clipped_and_nan_is_rejected():
    env = DuckMazeEnv()
    expected = run_episode(env, [(-1, 1)])
    np.testing.assert_equal(run_episode(env, [(-7, np.inf)]), expected)
    with pytest.raises(ValueError, match="action .*NaN"):
        env.step((0, np.nan))


@few_examples
@given(
    actions=action_lists,
    layout=st.sampled_from([maze.BIASED_T, maze.TRIPLE_T, DIAGONAL_GAP]),
    max_speed=st.sampled_from([0.31, 1, 2, 7.3, 100]),
)
def test_no_substep_enters_wall(actions, layout, max_speed):
    env = DuckMazeEnv(layout, max_speed=max_speed)
    points = [env.start]
    get_pose = pybullet.getBasePositionAndOrientation

    def record_pose(*args, **kwargs):
        position, orientation = get_pose(*args, **kwargs)
        points.append(position[:2])
        return position, orientation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pybullet, "getBasePositionAndOrientation", record_pose)
        run_episode(env, actions)
    path = np.linspace(points[:-1], points[1:], 8).reshape(-1, 1, 2)
    walls = [cell for cell, symbol in env.cells.items() if symbol in "#?"]
    offsets = np.maximum(abs(path - walls) - 0.5, 0)
    assert np.linalg.norm(offsets, axis=-1).min() > maze.NEAR_PLANE


def test_diagonal_gap_is_impassable():
    env = DuckMazeEnv(DIAGONAL_GAP, max_speed=50)
    episode = run_episode(env, [TURN_RIGHT, (0.5, -1)] + [FORWARD] * 28)
    assert 1.4 < episode.positions.max() < 1.5


def test_high_speed_step_stops_in_exit():
    episode = run_episode(DuckMazeEnv(CORRIDOR, max_speed=100), [FORWARD])
    assert get_outcome(episode.infos[-1]) == (True, 0)
    assert episode.positions[-1].round().tolist() == [0, 1]


@few_examples
@given(action_lists)
def test_mirrored_maze_is_reflection(actions):
    original = run_episode(DuckMazeEnv(traps=True), actions)
    mirrored_actions = np.multiply(actions, [-1, 1])
    mirrored = run_episode(DuckMazeEnv(traps=True, mirrored=True), mirrored_actions)
    assert np.allclose(mirrored.positions * [1, -1] + [0, 5], original.positions, atol=0.01)
    assert mirrored.rewards == original.rewards
    assert get_outcome(mirrored.infos[-1]) == get_outcome(original.infos[-1])
    mismatches = abs(mirrored.images[:, :, ::-1] - original.images) > 0.05
    assert mismatches.mean() < 0.01  # a pixel on an edge can round to either side


@few_examples
@given(action_lists, action_lists)
def test_episode_is_independent_of_previous_episode(previous_actions, actions):
    env = DuckMazeEnv(traps=True)
    run_episode(env, previous_actions, seed=1)
    expected = run_episode(DuckMazeEnv(traps=True), actions)
    np.testing.assert_equal(run_episode(env, actions), expected)


# Rewards and infos


def test_biased_maze_rewards():
    env = gym.make("DuckMaze/BiasedT-v0", layout=CORRIDOR)
    rewards = [run_episode(env, [FORWARD] * 2, seed).rewards[-1] for seed in range(200)]
    assert sorted(set(rewards)) == pytest.approx([0, 10 * 0.99**2])
    assert 4 < np.mean(rewards) < 6
    episode = run_episode(env, [TURN_RIGHT, TURN_RIGHT, FORWARD])
    assert episode.rewards == pytest.approx([0, 0, 0.99**3])
    assert get_outcome(episode.infos[-1]) == (False, 1)


@pytest.mark.parametrize("env_id", ENV_IDS[1:])
def test_custom_layout_keeps_registered_rewards_and_speed(env_id):
    env = gym.make(env_id, layout=CORRIDOR)
    episode = run_episode(env, [FORWARD] * 2)
    assert episode.rewards == pytest.approx([0, 10 * 0.99**2])
    assert episode.positions[1] == pytest.approx((2 - 0.83, 1))
    assert run_episode(env, [TURN_RIGHT, TURN_RIGHT, FORWARD]).rewards == [0, 0, -0.5]


def test_correct_rewards_accepts_scalar():
    episode = run_episode(DuckMazeEnv(CORRIDOR, correct_rewards=10), [FORWARD] * 2)
    assert episode.rewards == pytest.approx([0, 10 * 0.99**2])


def test_collision_is_penalized_and_resting_contact_is_not():
    episode = run_episode(DuckMazeEnv(CORRIDOR), [TURN_RIGHT, FORWARD, FORWARD, STOP])
    assert episode.rewards == [0, -1, -1, 0]


def test_default_step_limit_terminates_with_penalty():
    episode = run_episode(DuckMazeEnv(), [STOP] * 40)
    assert episode.rewards == [0] * 29 + [-1]
    assert get_outcome(episode.infos[-1]) == (False, -1)
    assert json.loads(episode.infos[-1]["route"]) == {
        "layout": maze.BIASED_T.split(),
        "mirrored": False,
        "positions": [[3, 1]] * 31,
    }


@pytest.mark.parametrize("max_steps", [2, np.int64(5), 45.0])
def test_max_steps_sets_step_limit(max_steps):
    episode = run_episode(DuckMazeEnv(CORRIDOR, max_steps=max_steps), [STOP] * 50)
    assert episode.rewards == [0] * (int(max_steps) - 1) + [-1]


def test_outcome_is_reported_on_every_step():
    episode = run_episode(DuckMazeEnv(make_corridor(3)), [FORWARD] * 3)
    assert list(map(get_outcome, episode.infos)) == [(False, -1), (False, -1), (True, 0)]
    assert ["route" in info for info in episode.infos] == [False, False, True]


# Observations


@pytest.mark.parametrize("image_size, stride", [(1, 9), (5, 3), (8, 3), (84, 3)])
def test_image_size_keeps_field_of_view(image_size, stride):
    actions = [(0.1, -0.5)]
    image = run_episode(DuckMazeEnv(image_size=image_size), actions).images[-1]
    large_image = run_episode(DuckMazeEnv(image_size=stride * image_size), actions).images[-1]
    expected = large_image[stride // 2 :: stride, stride // 2 :: stride]  # same pixel centres
    assert image.shape == (image_size, image_size, 4)
    assert (abs(image - expected)[..., :3] > 0.05).mean() < 0.02


def test_image_shows_wall_colors_background_and_inverse_depth():
    image = DuckMazeEnv(CORRIDOR).reset()[0]["image"]
    assert image[0, 3].tolist() == [1, 1, 1, 0]  # background
    for column, wall_index in [(0, 2), (7, 3)]:
        color = image[4, column, :3]
        expected = np.array(maze.get_wall_color(wall_index)[:3])
        assert color / color.max() == pytest.approx(expected / expected.max(), abs=0.02)
    # The side walls are 0.5 m away, so inverse depth is proportional to the pixel's x.
    assert image[4, :3, 3] == pytest.approx([1, 5 / 7, 3 / 7], abs=0.04)


def test_only_enabled_traps_change_color():
    actions = [STOP] * 29
    disabled = run_episode(DuckMazeEnv(TRAP_AHEAD), actions).images
    assert (disabled == disabled[0]).all()
    env = DuckMazeEnv(TRAP_AHEAD, traps=True)
    wall_images = run_episode(env, [TURN_RIGHT] + actions).images[1:]
    assert (wall_images == wall_images[0]).all()
    trap_images = np.concatenate([run_episode(env, actions, seed).images for seed in range(3)])
    assert len(np.unique(trap_images[:, 4, 4, :3], axis=0)) == 8
    assert (trap_images[..., 3] == disabled[0, ..., 3]).all()


@pytest.mark.parametrize("layout", [DIAGONAL_GAP, maze.BIASED_T])
def test_vertex_in_camera_plane_does_not_corrupt_image(layout):
    env = DuckMazeEnv(layout)
    for turn_count in range(4):
        turns = [TURN_RIGHT] * turn_count
        exact = run_episode(env, turns + [(0.5, -1)])
        perturbed = run_episode(env, turns + [(0.501, -1)])
        assert np.allclose(exact.images, perturbed.images, atol=0.01)


@pytest.mark.parametrize("has_numpy", [False, True])
def test_observation_is_independent_of_pybullet_numpy_support(has_numpy, monkeypatch):
    expected = run_episode(DuckMazeEnv(), [FORWARD])
    get_camera_image = pybullet.getCameraImage

    def convert_camera_image(**kwargs):
        width, height, rgba, depth, mask = get_camera_image(**kwargs)
        rgba = np.array(rgba, np.uint8).reshape(height, width, 4)
        depth = np.array(depth, np.float32).reshape(height, width)
        if not has_numpy:
            rgba, depth = tuple(rgba.ravel().tolist()), tuple(depth.ravel().tolist())
        return width, height, rgba, depth, mask

    monkeypatch.setattr(pybullet, "getCameraImage", convert_camera_image)
    np.testing.assert_equal(run_episode(DuckMazeEnv(), [FORWARD]), expected)


def test_nan_depth_retries_are_bounded(monkeypatch):
    result = (8, 8, [0] * 256, [np.nan] * 64, None)
    monkeypatch.setattr(pybullet, "getCameraImage", lambda **kwargs: result)
    with pytest.raises(RuntimeError, match="NaN depths"):
        DuckMazeEnv().reset()


# Rendering


def test_top_view_shows_duck_and_exits():
    env = DuckMazeEnv("##O#\n##.#\n##S#\n##X#", render_mode="rgb_array")
    env.reset()
    first_view = env.render()[:, :320]
    env.step(FORWARD)
    changed_pixels = np.argwhere((first_view != env.render()[:, :320]).any(axis=-1))
    assert np.unique(changed_pixels // 80, axis=0).tolist() == [[1, 2], [2, 2]]
    correct_color, wrong_color = first_view[[40, 280], 200]
    assert correct_color / correct_color.max() == pytest.approx([0.5, 1, 0.5], abs=0.05)
    assert wrong_color.min() == wrong_color.max() < 255


@pytest.mark.parametrize("layout, image_size", [(maze.BIASED_T, 8), (make_corridor(48), 13)])
def test_frame_has_fixed_size_and_shows_observation(layout, image_size):
    env = DuckMazeEnv(layout, max_steps=50, image_size=image_size, render_mode="rgb_array")
    image = run_episode(env, [(0.3, 0)]).images[-1]
    frame = env.render()
    assert (frame.shape, frame.dtype) == ((320, 640, 3), np.uint8)
    expected = np.kron(np.round(255 * image[..., :3]), np.ones([312 // image_size] * 2 + [1]))
    assert np.array_equal(frame[4:-4, 324:-4], expected)


def test_repeated_render_creates_no_shapes_or_bodies(monkeypatch):
    env = DuckMazeEnv(render_mode="rgb_array")
    env.reset()
    expected = env.render()
    monkeypatch.delattr(pybullet, "createVisualShape")
    monkeypatch.delattr(pybullet, "createMultiBody")
    env.reset()
    assert np.array_equal(env.render(), expected)


def test_render_does_not_change_observations():
    env = DuckMazeEnv(traps=True, render_mode="rgb_array")
    env.reset()
    env.render()
    actions = [FORWARD, TURN_LEFT, STOP, TURN_LEFT]  # faces an exit, then the start
    expected = run_episode(DuckMazeEnv(traps=True), actions)
    np.testing.assert_equal(run_episode(env, actions), expected)


def test_human_mode_shows_rgb_array_frame_without_display(monkeypatch):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "pause", lambda interval: None)
    env = DuckMazeEnv(render_mode="rgb_array")
    env.reset()
    DuckMazeEnv(render_mode="human").reset()
    assert np.array_equal(plt.gca().images[0].get_array(), env.render())
    plt.close()


# Simulator lifetime


def test_close_does_not_affect_other_envs():
    expected = run_episode(DuckMazeEnv(maze.T), [FORWARD] * 3)
    first, second = DuckMazeEnv(), DuckMazeEnv(maze.T)
    first.close()
    third = DuckMazeEnv(maze.T)  # reuses the first one's PyBullet client id
    first.close()
    for env in (second, third):
        np.testing.assert_equal(run_episode(env, [FORWARD] * 3), expected)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
@settings(max_examples=5)
@given(actions=action_lists, copy_index=st.integers(0, 20))
def test_copy_continues_episode_independently(clone, actions, copy_index):
    env = DuckMazeEnv(maze.ROOM, traps=True)
    run_episode(env, actions[:copy_index])
    env_copy = clone(env)
    expected = [env.step(action) for action in actions[copy_index:]]
    env.close()
    np.testing.assert_equal([env_copy.step(action) for action in actions[copy_index:]], expected)


def test_copy_of_wrapped_env_owns_its_client():
    env = gym.make("DuckMaze/T-v0", image_size=4)
    env_copy = copy.deepcopy(env)
    client = env_copy.unwrapped.client
    np.testing.assert_equal(run_episode(env_copy, [FORWARD]), run_episode(env, [FORWARD]))
    del env_copy
    gc.collect()
    assert not pybullet.isConnected(**client)
    assert pybullet.isConnected(**env.unwrapped.client)


# Layouts and arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_layout_is_read_from_file(encoding, tmp_path, monkeypatch):
    path = tmp_path / "maze.txt"
    path.write_text(CORRIDOR, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    for layout in (path, str(path), "~/maze.txt"):
        assert DuckMazeEnv(layout).rows == CORRIDOR.split()


@few_examples
@given(length=st.integers(1, 40), max_speed=st.floats(0.3, 5))
def test_corridor_is_accepted_exactly_when_winnable(length, max_speed):
    layout = make_corridor(length)
    env = DuckMazeEnv(layout, max_speed=max_speed, max_steps=200)
    step_count = len(run_episode(env, [FORWARD] * 200).rewards)
    DuckMazeEnv(layout, max_speed=max_speed, max_steps=step_count)
    with pytest.raises(ValueError, match="max_steps"):
        DuckMazeEnv(layout, max_speed=0.999 * max_speed, max_steps=step_count - 1)


@few_examples
@given(seed=st.integers(0, 1000))
def test_lower_bound_never_exceeds_successful_path(seed):
    rng = np.random.default_rng(seed)
    grid = np.pad(rng.choice(list("...#"), size=(5, 5)), 1, constant_values="O")
    grid[3, 2:5] = list(".S.")
    grid[3, 1] = "."
    layout = "\n".join(map("".join, grid))
    env = DuckMazeEnv(layout, max_speed=0.5, max_steps=60)
    episode = run_episode(env, [(turn, 1) for turn in rng.uniform(-0.5, 0.5, 60)])
    if episode.infos[-1]["is_success"]:
        path_length = np.linalg.norm(np.diff(episode.positions, axis=0), axis=1).sum()
        DuckMazeEnv(layout, max_speed=path_length, max_steps=1)


def test_lower_bound_allows_diagonal_path():
    env = DuckMazeEnv(OPEN_ROOM, max_speed=9.3, max_steps=2)
    assert run_episode(env, [(0.5, -1), FORWARD]).infos[-1]["is_success"]
    DuckMazeEnv(OPEN_ROOM, max_speed=9.3, max_steps=1)


@given(
    indent=st.sampled_from(["", "  ", "\t"]),
    newline=st.sampled_from(["\n", "\r\n", " \n"]),
    margin=st.sampled_from(["", "\n", "\n\n", "\ufeff", "\ufeff\n", "\u200b"]),
    layout=st.sampled_from([CORRIDOR, CORRIDOR.lower()]),
)
def test_parse_layout_ignores_formatting(indent, newline, margin, layout):
    text = margin + textwrap.indent(layout, indent) + margin
    assert maze.parse_layout(text.replace("\n", newline)) == ["#O#", "#.#", "#S#", "#X#"]


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"layout": ""}, "one start"),
        ({"layout": "#O#\n#.#\n###"}, "one start .* has 0"),
        ({"layout": "#O#\n#S#\n#S#\n###"}, "one start .* has 2"),
        ({"layout": "#O#\n#S#\n#Z#"}, "unknown symbol 'Z' in row 3"),
        ({"layout": "#O#\n#S\n###"}, "row 2 has 2 cells"),
        ({"layout": "#O#\n###\n#S#\n###"}, "no correct exit"),
        ({"layout": "#O#\n#S.\n###"}, r"off the grid .*\(1, 3\)"),
        ({"layout": "#\n" * 51}, "too large: 51 by 1"),
        ({"layout": ["#O#"]}, "layout must be text"),
        ({"layout": "missing.txt"}, "layout='missing.txt' .*FileNotFoundError"),
        ({"layout": "."}, "readable text file"),
        ({"layout": "#" * 10**6}, "^.{,400}$"),
        ({"layout": "#X#\n#S#\n###"}, "no correct exit"),
        ({"layout": "#O#\n#X#\n#S#\n###"}, "no correct exit"),
        ({"layout": "O##\n#SX\n###"}, "no correct exit"),
        ({"layout": make_corridor(40)}, "39.5 m .*max_steps=30 at max_speed=1.0"),
        ({"layout": SERPENTINE, "max_steps": 7}, "too far for max_steps=7"),
        ({"layout": OPEN_ROOM, "max_steps": 8}, "9.2 m"),
        ({"layout": CORRIDOR, "traps": True}, "traps=True.* no trap"),
        ({"layout": "#O#\n#S#\n###\n#?#", "traps": True}, "traps=True.* no trap"),
        ({"correct_rewards": []}, "correct_rewards"),
        ({"correct_rewards": [1, np.inf]}, "correct_rewards .* not inf"),
        ({"wrong_reward": None}, "wrong_reward .* not None"),
        ({"max_speed": "1"}, "max_speed .* not '1'"),
        ({"max_steps": 0}, "max_steps .* not 0"),
        ({"max_steps": 30.5}, "max_steps .* not 30.5"),
        ({"image_size": True}, "image_size .* not True"),
        ({"image_size": 10**9}, "image_size .* 1 to 256, not 1000000000"),
        ({"max_speed": 0}, "max_speed"),
        ({"max_speed": np.nan}, "max_speed .* not nan"),
        ({"traps": "false"}, "traps .* not 'false'"),
        ({"mirrored": None}, "mirrored .* not None"),
        ({"render_mode": "rgb"}, "render_mode .*rgb_array.* not 'rgb'"),
    ],
)
def test_invalid_argument_raises_value_error(kwargs, message, monkeypatch):
    monkeypatch.delattr(pybullet, "connect")  # validation precedes allocation
    with pytest.raises(ValueError, match=message):
        DuckMazeEnv(**kwargs)
