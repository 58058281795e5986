import csv

import ablations
import cvae_ablations
import decode_features
import imageio.v3 as iio
import maze_predictions
import numpy as np
import play
import pytest
import torch
import trap_bonus
import trap_time
from torch.testing import assert_close

import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac
from duck_maze_env import DuckMazeEnv


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    stages = {"env_id": ("DuckMaze/T-v0", "DuckMaze/DoubleT-v0"), "total_episodes": (2, 1)}
    sac.train(sac.Args(run_dir=str(root / "sac"), max_episode_steps=3, **stages))
    flags = {"num_envs": 2, "num_steps": 16, "total_timesteps": 32, "max_episode_steps": 3}
    for name, env_id in ("atari", "ALE/SpaceInvaders-v5"), ("maze", "DuckMaze/T-v0"):
        ppo.train(ppo.Args(run_dir=str(root / name), env_id=env_id, **flags))
    return root


@pytest.mark.parametrize(
    "name, video, shape",
    [("sac", "a.gif", (320, 640)), ("maze", "a.mp4", (320, 640)), ("atari", "a.mp4", (210, 160))],
)
def test_recording_changes_neither_the_scores_nor_the_run(runs, name, video, shape, tmp_path):
    checkpoint = (runs / name / "checkpoint.pt").read_bytes()
    assert play.play_run(runs / name, 2, video=tmp_path / video) == play.play_run(runs / name, 2)
    frames = np.array(list(iio.imiter(tmp_path / video)))
    assert frames.shape[1:3] == shape and len(frames) >= 6
    assert (runs / name / "checkpoint.pt").read_bytes() == checkpoint


def test_the_priors_prediction_ignores_the_latest_observation(runs):
    _, agent = play.load_run(runs / "sac")
    batch, predictions = sac.Batch([agent.replay[-1]], [1]), []
    for _ in range(2):
        torch.manual_seed(0)
        predictions.append(maze_predictions.predict_observations(agent.model, batch))
        batch.obs[1] = 1 - batch.obs[1]
    before, after = predictions
    assert torch.equal(before["prior"][1], after["prior"][1])
    assert not torch.equal(before["posterior"][1], after["posterior"][1])


def test_the_prediction_figure_shows_the_played_observations(runs, tmp_path):
    figure = maze_predictions.plot_predictions(runs / "sac", tmp_path / "figure.png")
    _, agent = play.load_run(runs / "sac")
    env = sac.make_env(agent.args)
    torch.manual_seed(1)
    expected = sac.collect_episode(env, agent)[0].obs[1:, :-1].view(3, 8, 8, 4)[..., :3]
    assert np.array_equal([ax.images[0].get_array() for ax in figure.axes[:3]], expected)
    assert [ax.get_ylabel() for ax in figure.axes[::3]] == ["observed", "prior", "posterior"]


def test_the_feature_figure_has_a_point_for_each_valid_step(runs, tmp_path):
    figure = decode_features.plot_features(runs / "atari", tmp_path / "a.png", 1, updates=2)
    assert len(figure.axes[0].collections[0].get_offsets()) == 128 * 3 / 4
    assert [ax.images[0].get_size() for ax in figure.axes[1:]] == [(84, 84)] * 12
    with pytest.raises(ppo.RunError, match="not an Atari run"):
        decode_features.plot_features(runs / "maze")


@pytest.mark.parametrize("name", ablations.PATCHES)
def test_an_ablation_changes_training_and_has_its_own_exp_name(name, tmp_path):
    ablated, plain = (sac.Args(run_dir=str(tmp_path / x), total_episodes=(3,)) for x in "ab")
    agents = ablations.train_ablation(name, ablated), sac.train(plain)
    assert not torch.equal(*(agent.actor.mean.weight for agent in agents))
    with pytest.raises(sac.RunError, match=f"exp_name is sac_vrnn_curiosity-{name}"):
        sac.train(ablated)
    resumed = ablations.train_ablation(name, sac.parse_args(["--run-dir", ablated.run_dir]))
    assert resumed.args == agents[0].args


@pytest.mark.parametrize("name", cvae_ablations.NAMES)
def test_a_cvae_ablation_changes_training_and_has_its_own_exp_name(name, tmp_path):
    flags = {"env_id": "Pendulum-v1", "num_envs": 2, "num_steps": 16, "total_timesteps": 64}
    ablated, plain = (ppo.Args(run_dir=str(tmp_path / x), **flags) for x in "ab")
    agents = cvae_ablations.train_ablation(name, ablated), ppo.train(plain)
    assert not torch.equal(*(agent.policy.critic[0].weight for agent in agents))
    with pytest.raises(ppo.RunError, match=f"exp_name is ppo_cvae_surprise-{name}"):
        ppo.train(ablated)


def test_return_scaling_sums_along_time_and_not_across_environments():
    bonus, sums = torch.tensor([[1.0, 0.0]] * 3), torch.tensor([1, 1.5, 1.75, 0, 0, 0])
    scaled = cvae_ablations.ReturnScaler(0.5).scale_bonus(bonus)
    assert_close(scaled, bonus / sums.std(correction=0))
    assert cvae_ablations.ReturnScaler(0.5).scale_bonus(torch.zeros(3, 2)).tolist() == [[0, 0]] * 3


def test_a_minigrid_task_is_one_hot_and_succeeds_only_at_the_goal():
    env = ppo.make_env(ppo.Args(env_id="experiments.minigrid_tasks:DoorKey-5x5-v0"))
    obs, _ = env.reset(seed=0)
    assert obs.reshape(49, 20).sum(1).tolist() == [3] * 49
    outcomes, actions = set(), iter(np.random.default_rng(0).integers(7, size=(30_000, 1)))
    while len(outcomes) < 2:
        _, _, terminated, _, info = env.step(next(actions))
        if info:
            outcomes.add((terminated, info["result"].success))
            env.reset()
    assert outcomes == {(True, 1), (False, 0)}


def test_the_authors_prior_makes_speed_cheaper_in_a_right_turn():
    right_and_left = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])
    assert ablations.compute_one_sided_prior_loss(right_and_left).tolist() == [0.5, 2.5]
    assert sac.compute_prior_loss(right_and_left).tolist() == [1, 1]


def test_a_fresh_history_of_the_replayed_actions_gives_the_same_q_values(runs):
    _, agent = play.load_run(runs / "sac")
    batch, critic = sac.Batch(list(agent.replay), [1, 1, 1]), agent.critics[0]
    q_values = ablations.compute_q_with_fresh_history(critic, batch, batch.action)
    assert_close(q_values, critic(batch, batch.action))


def test_the_random_walks_visit_the_same_positions_in_every_variant():
    off, on, mirrored = (
        trap_bonus.collect_random_walks(sac.Args(**flags), 3).obs[:, :-1].view(-1, 8, 8, 4)
        for flags in ({}, {"traps": True}, {"mirrored": True})
    )
    assert torch.equal(off[..., 3], on[..., 3]) and not torch.equal(off, on)
    assert torch.allclose(off, mirrored.flip(2), atol=0.01)


def test_trap_bonus_reports_both_bonuses_on_both_kinds_of_view(runs):
    row = trap_bonus.measure_run(runs / "sac", episode_count=10)
    means = [value for key, value in row.items() if key.endswith("_views")]
    assert len(set(means)) == 4 and all(0 < mean < 1 for mean in means)


@pytest.mark.parametrize("traps", [False, True])
def test_a_rotating_duck_faces_traps_in_one_direction(traps):
    layout = "###O###\n###.###\n###S???\n#######"
    env = trap_time.TrapRecorder(DuckMazeEnv(layout, traps), DuckMazeEnv(layout, not traps))
    env.reset(seed=1)
    for _ in range(4):
        env.step(np.array([1.0, -1.0]))
    assert env.faces_traps == [True, False, False, False]


def test_trap_time_reads_only_maze_runs(runs, capsys):
    trap_time.measure_runs([runs / "sac", runs / "maze"], episodes=5)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert len(rows) == 2 and all(0 < float(row["facing_traps"]) < 1 for row in rows)
    assert rows[0]["success"] == "0.00"  # three steps cannot reach the double T's exit
    with pytest.raises(ppo.RunError, match="not trained in a duck maze"):
        trap_time.measure_runs([runs / "atari"])
