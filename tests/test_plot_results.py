import csv
import itertools
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

import plot_results as pr

RETURN = "charts/episodic_return"
CLEANRL = {
    "exp_name": "ppo_atari",
    "seed": 1,
    "env_id": "BreakoutNoFrameskip-v4",
    "total_timesteps": 100,
}
PPO = CLEANRL | {
    "exp_name": "ppo_cvae_surprise",
    "curiosity": "cvae",
    "env_kwargs": "{}",
    "anneal_lr": True,
}
MAZE = {
    "exp_name": "sac_vrnn_curiosity",
    "seed": 1,
    "env_id": "DuckMaze/T-v0",
    "total_episodes": 20,
    "traps": False,
    "mirrored": False,
    "env_kwargs": "{}",
    "curiosity": "hidden_state",
    "alpha": None,
    "eta": 1.0,
}
LAYOUT = ["??###", "X...O", "??S##", ".###."]
CLOCK = itertools.count(1)
few_examples = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def write_log(directory, config, scalars, routes=(), purge_step=None, tensors=False):
    """Write one event file as SummaryWriter does. `scalars` maps a tag to (step, value) pairs."""
    events = [Event(file_version="brain.Event:2")]
    if purge_step:
        events.append(Event(step=purge_step, session_log={"status": "START"}))
    if config:
        rows = [f"|{key}|{str(value).replace('|', r'\|')}|" for key, value in config.items()]
        table = "\n".join(["|param|value|", "|-|-|", *rows])
        events.append(make_text_event("hyperparameters", table, step=(purge_step or 1) - 1))
    for tag, points in scalars.items():
        for step, value in points:
            payload = {"tensor": make_tensor_proto(value)} if tensors else {"simple_value": value}
            events.append(Event(step=step, summary={"value": [{"tag": tag, **payload}]}))
    events += [make_text_event("route", text, step) for step, text in routes]

    wall_time = next(CLOCK)
    # The names sort newest first, so the reader must order the files by wall time.
    path = Path(directory, f"events.out.tfevents.{10**6 - wall_time}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for event in events:
            event.wall_time = wall_time
            RecordWriter(file).write(event.SerializeToString())
    return path


def make_text_event(name, text, step):
    value = {"tag": name + "/text_summary", "tensor": make_tensor_proto([text])}
    return Event(step=step, summary={"value": [value]})


def make_route(positions, mirrored=False):
    return json.dumps({"layout": LAYOUT, "mirrored": mirrored, "positions": positions})


def make_constant(value, start=1, stop=100, tag=RETURN):
    return {tag: [(step, value) for step in range(start, stop + 1)]}


def make_maze_scalars(exits, stages=None):
    """Return the scalars of five-step episodes. Exit 1 is the correct one."""
    successes = [index == 1 for index in exits]
    columns = {
        RETURN: successes,
        "charts/success": successes,
        "charts/exit": exits,
        "charts/stage": stages or [0] * len(exits),
    }
    return {
        tag: [(5 * episode, float(value)) for episode, value in enumerate(values, start=1)]
        for tag, values in columns.items()
    }


def load_runs():
    return pr.load_runs((Path(),))


def get_values(run, tag=RETURN):
    return run.scalars[tag]["value"].tolist()


def get_seed_counts(*configs, pool=()):
    """Return environment -> label -> seed count for runs with the hyperparameters `configs`."""
    runs = [pr.Run(Path("a/b"), {k: str(v) for k, v in c.items()}, {}, {}) for c in configs]
    for run in runs:
        pr.normalize_run(run)
    panels = pr.group_runs(runs, pr.Args(pool=pool))
    return {
        env_id: {group.label: len(group.runs) for group in groups}
        for env_id, groups in panels.items()
    }


def get_labels(*configs):
    (seed_counts,) = get_seed_counts(*configs).values()
    return list(seed_counts)


def get_legend_labels(ax):
    return [text.get_text().strip() for text in ax.get_legend().texts]


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


def get_band_limits(ax):
    vertices = np.concatenate([path.vertices for path in ax.collections[0].get_paths()])
    return vertices[:, 1].min(), vertices[:, 1].max()


def run_cli(*argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["plot_results.py", *argv])
        pr.main()


def make_figure(*argv):
    """Run the command line, and return its figure instead of rendering it."""
    figures = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        run_cli(*argv)
    return figures[0]


def make_csv_rows(*argv):
    run_cli("table", ".", "--out", "table.csv", *argv)
    with open("table.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["environment", "agent", "seeds", "mean", "std"]
    return rows


@pytest.fixture(autouse=True)
def change_to_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


# Reading


def test_all_25000_points_are_read():
    write_log("a", CLEANRL, {RETURN: [(step, step) for step in range(25_000)]})
    assert get_values(load_runs()[0]) == list(range(25_000))


def test_memory_does_not_grow_with_unrequested_tags():
    write_log("a", CLEANRL, make_constant(1.0, stop=10) | make_constant(2.0, 1, 10_000, "loss"))
    tracemalloc.start()
    (run,) = pr.load_runs((".",), {RETURN})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 16 * 10_000 + 2**17  # the points of "loss", plus the file buffer
    assert run.scalars["loss"]["step"].tolist() == [1, 10_000]
    assert get_values(run) == [1.0] * 10


@pytest.mark.parametrize("value", [2.5, np.float64(2.5), np.float16(2.5), 3])
def test_tensor_scalars_are_read(value):
    scalars = {RETURN: [(1, value)], "histogram": [(1, [[0.0, 1.0, 2.0]])]}
    write_log("a", CLEANRL, scalars, tensors=True)
    (run,) = load_runs()
    assert list(run.scalars) == [RETURN]
    assert get_values(run) == [value]


def test_unordered_steps_are_sorted_stably():
    write_log("a", CLEANRL, {RETURN: [(2, 9.0), (2, 3.0), (1, 5.0)]})
    assert get_values(load_runs()[0]) == [5, 9, 3]


@pytest.mark.parametrize("corruption", ["truncate", "flip"])
@pytest.mark.parametrize("offset", [1, 5, 20, 47, 52])
def test_corrupt_file_yields_its_valid_prefix_and_a_warning(capsys, corruption, offset):
    path = write_log("a", CLEANRL, make_constant(2.0))
    data = bytearray(path.read_bytes())
    data[-offset] ^= 1
    path.write_bytes(data[:-offset] if corruption == "truncate" else data)
    assert get_values(load_runs()[0]) == [2.0] * 99
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("purge_step", [101, None])
def test_resumed_run_is_one_run_and_newer_values_win(purge_step):
    write_log("a", CLEANRL, make_constant(1.0, stop=150))
    resumed = CLEANRL | {"total_timesteps": 200, "source_hash": "0123abcd", "cuda": True}
    write_log("a", resumed, make_constant(2.0, start=101, stop=120), purge_step=purge_step)
    (run,) = load_runs()
    assert run.scalars[RETURN]["step"].tolist() == list(range(1, 121))
    assert get_values(run) == [1.0] * 100 + [2.0] * 20
    assert run.config["total_timesteps"] == "200"


def test_purge_step_discards_steps_that_are_not_logged_again():
    write_log("a", MAZE, make_constant(1.0, stop=150), routes=[(150, make_route([[2, 2]]))])
    write_log("a", MAZE, {}, purge_step=101)
    (run,) = load_runs()
    assert pr.get_length(run) == 100
    assert not run.routes


def test_restart_from_the_initial_checkpoint_replaces_the_run():
    write_log("a", PPO, make_constant(1.0), purge_step=1)
    write_log("a", PPO, make_constant(2.0, stop=3), purge_step=1)
    assert list(map(get_values, load_runs())) == [[2.0] * 3]


@pytest.mark.parametrize(
    "first, second, purge_step",
    [
        (CLEANRL, CLEANRL | {"seed": 2}, None),
        (CLEANRL, CLEANRL, None),
        ({}, {}, None),
        (PPO, PPO | {"curiosity": "icm"}, 1),
        (PPO, PPO | {"total_timesteps": 200}, 1),
        (PPO | {"source_hash": "a"}, PPO | {"source_hash": "b"}, 1),
    ],
)
def test_unrelated_event_files_in_one_directory_are_separate_runs(first, second, purge_step):
    write_log("a", first, make_constant(1.0), purge_step=purge_step)
    write_log("a", second, make_constant(2.0, start=7, stop=56), purge_step=purge_step)
    assert list(map(get_values, load_runs())) == [[1.0] * 100, [2.0] * 50]


def test_resume_is_matched_to_its_own_run_in_a_shared_directory():
    write_log("a", PPO, make_constant(1.0, stop=2), purge_step=1)
    write_log("a", PPO | {"seed": 2}, make_constant(2.0, stop=2), purge_step=1)
    write_log("a", PPO, make_constant(3.0, start=3, stop=3), purge_step=3)
    assert list(map(get_values, load_runs())) == [[1, 1, 3], [2, 2]]


@pytest.mark.parametrize("anneal_lr, expected_seed_counts", [(True, ["2", "1"]), (False, ["3"])])
def test_extended_run_is_pooled_only_without_a_schedule(anneal_lr, expected_seed_counts):
    config = PPO | {"anneal_lr": anneal_lr, "total_timesteps": 200}
    write_log("direct", config, make_constant(1.0, stop=200))
    for seed in 2, 3:
        write_log(f"s{seed}", config | {"seed": seed, "total_timesteps": 100}, make_constant(1.0))
        write_log(f"s{seed}", config | {"seed": seed}, make_constant(1.0, 101, 200), purge_step=101)
    assert [row[2] for row in make_csv_rows()] == expected_seed_counts


def test_extended_episode_budget_is_recorded_under_an_annealed_bonus():
    config = MAZE | {"anneal_bonus": True}
    write_log("a", config | {"total_episodes": 10}, make_constant(1.0))
    write_log("a", config | {"total_episodes": 20}, make_constant(1.0, 101, 200), purge_step=101)
    assert load_runs()[0].config["budget_before_step_101"] == "10"


def test_extension_without_a_step_leaves_the_run_finished():
    write_log("a", PPO, make_constant(1.0))
    write_log("a", PPO | {"total_timesteps": 200}, {}, purge_step=101)
    assert pr.is_finished(load_runs()[0])


def test_runs_without_scalars_are_named_in_warnings(capsys):
    write_log("good", CLEANRL, make_constant(1.0))
    write_log("just_started", CLEANRL, {})
    write_log("empty_file", {}, {}).write_bytes(b"")
    assert [run.directory.name for run in load_runs()] == ["good"]
    warnings = capsys.readouterr().err
    assert "just_started" in warnings
    assert "empty_file" in warnings


@pytest.mark.parametrize("argument", [".", "~/[a]", "~old runs", "link"])
def test_special_characters_in_paths(monkeypatch, tmp_path, argument):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    write_log("[a]/.hidden/run", CLEANRL, make_constant(1.0))
    Path("link").symlink_to("[a]")
    Path("~old runs").symlink_to("[a]")
    assert [run.directory.name for run in pr.load_runs((argument, argument))] == ["run"]


@few_examples
@given(st.text("ab é$=|\\{}", max_size=8).filter(lambda text: "\\|" not in text + "|"))
def test_hyperparameter_table_round_trips(value):
    config = {"note": value, "optimizer.lr": "1"}
    path = write_log("a", config, {})
    assert pr.read_event_file(path, tags=None).config == config


@pytest.mark.parametrize("text", ["north", "[1]", '{"layout": 3}', make_route([]), make_route([1])])
def test_foreign_route_is_ignored_with_a_warning(capsys, text):
    write_log("a", CLEANRL, make_constant(1.0), routes=[(1, text)])
    assert load_runs()[0].routes == {}
    assert "not a maze route" in capsys.readouterr().err


def test_stable_baselines3_runs_are_grouped_by_directory():
    tag = "rollout/ep_rew_mean"
    for value, name in enumerate(["pong/PPO_1", "pong/PPO_2", "pong/A2C_1", "qbert/PPO_1"]):
        write_log(name, {}, make_constant(value, tag=tag))
    assert [row[:4] for row in make_csv_rows("--tag", tag)] == [
        ["pong", "A2C", "1", "2.0"],
        ["pong", "PPO", "2", "0.5"],
        ["qbert", "PPO", "1", "3.0"],
    ]
    with pytest.raises(SystemExit, match=tag):
        run_cli(".")


def test_early_cleanrl_logs_share_a_panel_with_recent_ones():
    early = {"exp_name": "early", "gym_id": "BreakoutNoFrameskip-v4", "seed": 1}
    write_log("a", early, make_constant(1.0, tag="charts/episode_reward"))
    write_log("b", CLEANRL, make_constant(2.0))
    assert [row[:4] for row in make_csv_rows()] == [
        ["Breakout", "early", "1", "1.0"],
        ["Breakout", "ppo_atari", "1", "2.0"],
    ]


def test_foreign_values_of_known_hyperparameters_are_tolerated():
    config = PPO | {"env_kwargs": {"a": None}, "total_episodes": None, "total_timesteps": "1e2"}
    write_log("a", config | {"num_steps": None}, make_constant(1.0))
    assert make_csv_rows() == [["Breakout", "cvae", "1", "1.0", ""]]


# Grouping


def test_maze_agents_have_the_papers_acronyms_and_order():
    bonuses = ["constant", "hidden_state", "none", "prediction_error"]
    configs = [MAZE | {"curiosity": b, "alpha": alpha} for b in bonuses for alpha in (None, 0.0)]
    expected = ["N", "E", "P", "EP", "H", "EH", "E+constant", "alpha=0.0, curiosity=constant"]
    assert get_labels(*configs) == expected
    assert get_labels(MAZE, MAZE | {"alpha": 0.2}) == ["EH", "alpha=0.2"]
    assert get_labels(MAZE, MAZE | {"eta": 0.0}) == ["EH, eta=1.0", "eta=0.0"]


def test_hyperparameters_that_do_not_affect_learning_are_ignored():
    keys = "run_dir compile capture_video torch_deterministic wandb_project_name wandb_entity"
    first = MAZE | dict.fromkeys([*keys.split(), "bfloat16"], 1)
    second = MAZE | dict.fromkeys([*keys.split(), "bfloat16"], 0) | {"seed": 2}
    first["env_kwargs"] = '{"a": 1, "b": 2}'
    second["env_kwargs"] = '{"b":2,"a":1}'
    assert get_seed_counts(first, second) == {"DuckMaze/T-v0": {"EH": 2}}


@pytest.mark.parametrize("key", ["traps", "mirrored"])
def test_flag_and_env_kwarg_are_one_hyperparameter(key):
    configs = MAZE, MAZE | {key: True}, MAZE | {"env_kwargs": json.dumps({key: True})}
    expected = {f"EH, {key}=False": 1, f"EH, {key}=True": 2}
    assert get_seed_counts(*configs) == {"DuckMaze/T-v0": expected}
    assert get_seed_counts(*configs, pool=(key,)) == {"DuckMaze/T-v0": {"EH": 3}}


def test_label_shows_only_the_env_kwargs_that_differ():
    configs = [MAZE | {"env_kwargs": json.dumps({"layout": "S.O", "speed": x})} for x in (2, 10)]
    assert get_labels(*configs) == ["EH, env_kwargs.speed=2", "EH, env_kwargs.speed=10"]
    assert get_seed_counts(*configs, pool=("env_kwargs",)) == {"DuckMaze/T-v0": {"EH": 2}}


def test_labels_and_panels_are_in_numeric_order():
    values = [-2, -1, 1e-05, 0.001, 0.5, 2, 10]
    assert get_labels(*(PPO | {"k": x} for x in reversed(values))) == [f"k={x}" for x in values]
    env_ids = ["Grid-8x8", "Grid-16x16"]
    assert list(get_seed_counts(*(PPO | {"env_id": name} for name in env_ids[::-1]))) == env_ids


def test_labels_omit_differences_between_environments_and_between_scripts():
    pong = PPO | {"env_id": "Pong", "total_timesteps": 5, "gamma": 0}
    assert get_seed_counts(PPO | {"gamma": 1}, PPO | {"gamma": 0}, pong) == {
        "Breakout": {"gamma=0": 1, "gamma=1": 1},
        "Pong": {"gamma=0": 1},
    }
    labels = get_labels(PPO | {"gamma": 2}, CLEANRL | {"gamma": 0}, CLEANRL | {"gamma": 1})
    assert labels == ["ppo_atari, gamma=0", "ppo_atari, gamma=1", "ppo_cvae_surprise"]


def test_different_sources_are_never_pooled_and_are_labeled_only_if_ambiguous():
    new = PPO | {"source_hash": "aaaaaaaa", "new_flag": 1}
    edited = new | {"source_hash": "aaaaaaaa+bbbbbbbb"}
    assert set(get_labels(PPO, new, edited, edited | {"curiosity": "icm"})) == {
        "curiosity=cvae, source_hash=none",
        "curiosity=cvae, source_hash=aaaaaaaa",
        "curiosity=cvae, source_hash=aaaaaaaa+bbbbbbbb",
        "curiosity=icm",
    }


def test_ale_v5_is_a_separate_environment_except_in_version_0_1():
    v5 = {"env_id": "ALE/Breakout-v5"}
    assert get_seed_counts(PPO, PPO | v5) == {"Breakout": {"cvae": 2}}
    for config in PPO | {"source_hash": "aaaaaaaa"}, CLEANRL:
        assert list(get_seed_counts(config, config | v5)) == ["ALE/Breakout-v5", "Breakout"]


@few_examples
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["exp_name", "source_hash", "a", "b"]), st.integers(0, 1)),
        min_size=1,
    )
)
def test_different_configs_never_share_a_label(configs):
    (seed_counts,) = get_seed_counts(*(config | {"env_id": "e"} for config in configs)).values()
    expected = {frozenset(config.items()): configs.count(config) for config in configs}
    assert sorted(seed_counts.values()) == sorted(expected.values())


def test_duplicate_seed_warns_but_a_pooled_one_does_not(capsys):
    write_log("first", MAZE, make_maze_scalars([1] * 20))
    write_log("mirror", MAZE | {"mirrored": True}, make_maze_scalars([1] * 20))
    assert make_csv_rows("--pool", "mirrored")[0][2] == "2"
    assert not capsys.readouterr().err
    write_log("second", MAZE, make_maze_scalars([1] * 20))
    run_cli("table", ".")
    assert "second repeats the seed" in capsys.readouterr().err


# Statistics


def test_trailing_mean_matches_known_values():
    write_log("a", CLEANRL, {RETURN: [(1, 3.0), (2, 6.0), (2, 9.0), (4, 1.0)]})
    smoothed = pr.smooth_scalar(load_runs()[0], RETURN, "steps", np.arange(6.0), window=1)
    np.testing.assert_array_equal(smoothed, [np.nan, 3, 6, 7.5, 1, np.nan])


def test_band_is_the_95_percent_t_interval():
    for seed in 1, 2, 3:
        write_log(str(seed), CLEANRL | {"seed": seed}, make_constant(seed))
    half_width = 4.3027 / 3**0.5
    expected = pytest.approx((2 - half_width, 2 + half_width), abs=1e-4)
    assert get_band_limits(make_figure(".").axes[0]) == expected


@pytest.mark.parametrize("rates, limits", [((1, 1, 0.9), (0.8232, 1)), ((0, 0, 0.1), (0, 0.1768))])
def test_band_of_a_rate_stays_within_0_and_1(rates, limits):
    for seed, rate in enumerate(rates):
        write_log(str(seed), CLEANRL | {"seed": seed}, make_constant(rate))
    assert get_band_limits(make_figure(".").axes[0]) == pytest.approx(limits, abs=1e-4)


@pytest.mark.parametrize("success_count, seed_count", [(0, 3), (3, 3), (4, 9), (29, 30)])
def test_rate_interval_is_the_exact_binomial_interval(success_count, seed_count):
    rates = [1.0] * success_count + [0.0] * (seed_count - success_count)
    expected = scipy.stats.binomtest(success_count, seed_count).proportion_ci(0.99)
    assert pr.compute_rate_interval(rates) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("low, high", [(0.0, 1.0), (0.2, 0.9), (0.9, 1.0)])
def test_rate_interval_covers_the_true_mean_with_three_seeds(low, high):
    intervals = [pr.compute_rate_interval([high] * k + [low] * (3 - k)) for k in range(4)]
    for probability in np.linspace(0.01, 0.99, 50):
        true_mean = low + probability * (high - low)
        covered = [lower <= true_mean <= upper for lower, upper in intervals]
        assert scipy.stats.binom.pmf(range(4), 3, probability) @ covered >= 0.99


def test_significant_drop_needs_enough_seeds_and_a_lower_mean():
    assert pr.is_significant_drop([1.0] * 5, [0.0] * 5)  # p = 1/252
    assert not pr.is_significant_drop([1.0] * 4, [0.0] * 4)  # p = 1/70
    assert not pr.is_significant_drop([0.0] * 5, [1.0] * 5)
    assert not pr.is_significant_drop([1.0] * 20, [1.0] * 20)
    assert not pr.is_significant_drop([1.0] * 5, [])


@pytest.mark.parametrize(
    "budget, last_step, expected",
    [(3000, 2048, True), (3000, 1024, False), (2048, 1024, False), (1024_000, 1022_976, False)],
)
def test_run_is_finished_after_its_last_whole_rollout(budget, last_step, expected):
    config = CLEANRL | {"total_timesteps": budget, "num_envs": 8, "num_steps": 128}
    write_log("a", config, {RETURN: [(last_step, 1.0)]})
    assert pr.is_finished(load_runs()[0]) == expected


# Figures and tables


def test_seed_stopped_halfway_is_not_extrapolated(capsys):
    write_log("stopped", CLEANRL, make_constant(11.0, stop=50))
    for seed in range(2, 6):
        write_log(str(seed), CLEANRL | {"seed": seed}, make_constant(1.0))
    (ax,) = make_figure(".").axes
    steps, dotted = ax.lines[0].get_xydata().T
    solid = ax.lines[1].get_xydata()[:, 1]
    assert set(solid[(steps >= 1) & (steps <= 50)]) == {3.0}
    assert set(dotted[steps > 50]) == {1.0}
    assert np.isnan(solid[steps > 50]).all()
    assert get_legend_labels(ax) == ["ppo_atari (n=5→4)"]
    assert make_csv_rows()[0][2:4] == ["4", "1.0"]
    assert "stopped" in capsys.readouterr().err
    assert make_csv_rows("--unfinished")[0][2:4] == ["5", "3.0"]


def test_single_seed_has_no_interval():
    write_log("a", MAZE, make_maze_scalars([1] * 20))
    assert not make_figure(".").axes[0].collections[0].get_paths()
    assert not make_figure("bars", ".").axes[0].lines
    assert make_csv_rows() == [["DuckMaze/T-v0", "EH", "1", "1.0", ""]]


def test_episode_budget_selects_the_episode_axis():
    write_log("a", MAZE, make_maze_scalars([0] * 10 + [1] * 10))
    episodes, mean = make_figure(".", "--smooth", "0").axes[0].lines[0].get_xydata().T
    assert episodes[-1] == 20
    assert np.interp([10, 11], episodes, mean).tolist() == [0, 1]
    assert make_figure(".", "--x", "steps").axes[0].lines[0].get_xdata()[-1] == 100


def test_diverged_seed_is_reported(capsys):
    write_log("finite", CLEANRL, make_constant(1.0))
    write_log("diverged", CLEANRL | {"seed": 2}, make_constant(np.nan))
    write_log("other", PPO, make_constant(np.inf))
    assert make_csv_rows()[0][2:4] == ["2", "nan"]
    assert "diverged has NaN" in capsys.readouterr().err
    assert len(get_legend_labels(make_figure(".").axes[0])) == 2


def test_figure_options_apply_to_every_panel():
    for env_id, seed in itertools.product("ab", (1, 2)):
        write_log(f"{env_id}{seed}", PPO | {"env_id": env_id, "seed": seed}, make_constant(seed))
    options = "--title T --xlabel X --ylabel Y --xlim 0 50 --ylim -1 9 --show-seeds"
    figure = make_figure(".", *options.split(), "--labels", "cvae", "_ours")
    assert figure.get_suptitle() == "T"
    for ax in figure.axes:
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("X", "Y")
        assert (ax.get_xlim(), ax.get_ylim()) == ((0, 50), (-1, 9))
        assert get_legend_labels(ax) == ["_ours (n=2)"]
        assert [line.get_ydata()[-1] for line in ax.lines[2:]] == [1, 2]


def test_mixed_directory_has_consistent_colors_and_no_legend_over_a_panel():
    coefficients = [0.001, 0.01, 0.1, 1, 2, 10]
    for index, env_id in enumerate(["A", "B", "C", "DuckMaze/T-v0"]):
        for coefficient in coefficients[index:]:
            config = PPO | {"env_id": env_id, "int_coef": coefficient}
            write_log(f"{index}/{coefficient}", config, make_constant(coefficient, stop=3))
    write_log("sac", MAZE, make_maze_scalars([1] * 20))
    figure = make_figure(".")
    figure.draw_without_rendering()

    assert [ax.get_title() for ax in figure.axes] == ["A", "B", "C", "DuckMaze/T-v0"]
    styles = set()
    for ax in figure.axes:
        legend = ax.get_legend()
        assert not any(legend.get_window_extent().overlaps(other.bbox) for other in figure.axes)
        assert ax.bbox.height / figure.dpi > 2  # inches
        colors = [handle.get_color() for handle in legend.legend_handles]
        styles |= set(zip(get_legend_labels(ax), colors, strict=True))
    assert len(styles) == len(dict(styles)) == len(set(dict(styles).values())) == 7


def test_bars_show_the_last_ten_episodes_and_mark_a_drop():
    for seed in range(5):
        config = MAZE | {"seed": seed}
        write_log(f"clean{seed}", config, make_maze_scalars([0] * 11 + [1] * 9))
        write_log(f"traps{seed}", config | {"traps": True}, make_maze_scalars([1] * 12 + [0] * 8))
    figure = make_figure("bars", ".")
    (ax,) = figure.axes
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.9, 0.2])
    assert get_texts(ax) == ["n=5", "n=5", "*"]
    assert get_texts(figure.legends[0]) == ["no traps", "traps"]
    (ax,) = make_figure("bars", ".", "--pool", "traps").axes
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.55])
    assert get_texts(ax) == ["n=10"]


def test_each_finished_stage_is_scored_separately():
    staged = MAZE | {"env_id": "DuckMaze/T-v0 DuckMaze/DoubleT-v0", "total_episodes": "10 20"}
    routes = [(step, make_route([[2, 2]])) for step in (50, 150)]
    stages = [0] * 10 + [1] * 20
    write_log("finished", staged, make_maze_scalars([1] * 10 + [0] * 19 + [1], stages), routes)
    write_log("running", staged | {"seed": 2}, make_maze_scalars(stages[:-1], stages[:-1]))
    assert [row[:4] for row in make_csv_rows()] == [
        ["Stage 1: [T-v0] → DoubleT-v0", "EH", "2", "0.5"],
        ["Stage 2: T-v0 → [DoubleT-v0]", "EH", "1", "0.5"],
    ]
    assert [list(stage.routes) for stage in pr.split_stages(load_runs()[0])] == [[50], [150]]


def test_exit_fractions_count_only_the_seeds_that_played_the_episode():
    write_log("a", MAZE, make_maze_scalars([-1, 0, 1]))
    write_log("b", MAZE | {"seed": 2}, make_maze_scalars([0, 0]))
    (ax,) = make_figure("exits", ".").axes
    areas = {patch.get_label(): patch.get_data() for patch in ax.patches}
    assert {label: (area.values - area.baseline).tolist() for label, area in areas.items()} == {
        "correct exit": [0, 0, 1],
        "no exit": [0.5, 0, 0],
        "wrong exit 0": [0.5, 1, 0],
    }
    assert to_hex(ax.patches[2].get_facecolor()) == "#0072b2"
    assert ax.get_ylabel().endswith("(n=2→1)")


def test_mirrored_paths_end_at_the_exit_that_was_taken():
    routes = [(3, make_route([[2, 2], [1, 0]])), (5, make_route([[2, 2], [1, 4]]))]
    write_log("a", MAZE, make_maze_scalars([1]), routes)
    routes = [(5, make_route([[2, 2], [1, 0]], mirrored=True))]
    write_log("b", MAZE | {"mirrored": True}, make_maze_scalars([1]), routes)
    assert [ax.xaxis_inverted() for ax in make_figure("paths", ".").axes] == [False, True]
    (ax,) = make_figure("paths", ".", "--pool", "mirrored").axes
    (correct_exit,) = (text.get_position() for text in ax.texts if text.get_text() == "✓")
    assert [tuple(line.get_xydata()[-1]) for line in ax.lines] == [correct_exit] * 2
    assert ax.yaxis_inverted()
    assert "?" not in get_texts(ax)


def test_table_shows_the_mean_and_sample_std_of_the_last_tenth(capsys):
    for seed in 1, 2, 3:
        points = [(step, step * seed) for step in range(1, 101)]
        write_log(str(seed), CLEANRL | {"seed": seed}, {RETURN: points})
    run_cli("table", ".")
    cells = capsys.readouterr().out.splitlines()[2].strip("|").split("|")
    assert [cell.strip() for cell in cells] == ["Breakout", "ppo_atari", "3", "191.00 ± 95.50"]


def test_names_are_not_interpreted_as_markup_or_formulas():
    name = r"_é $\bad$ a|b [c](d)"
    write_log("é $x$", CLEANRL | {"exp_name": name, "env_id": "=1+1"}, make_constant(-1.0))
    assert make_csv_rows() == [["'=1+1", name, "1", "-1.0", ""]]
    assert make_csv_rows("--labels", name, "@sum")[0][1] == "'@sum"
    run_cli("table", ".", "--out", "table.md")
    assert r"\_é \$\\bad\$ a\|b [c]\(d)" in Path("table.md").read_text("utf-8")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run_cli(".", "--out", "curves.svg")
    assert f" {name} (n=1)" in ElementTree.parse("curves.svg").getroot().itertext()


# The command line


@pytest.mark.parametrize(
    "command, output_path, signature",
    [("bars", "a.pdf", b"%PDF"), ("exits", "new/a.svg", b"<?xml"), ("paths", "~a.png", b"\x89PNG")],
)
def test_suffix_selects_the_format(command, output_path, signature):
    routes = [(100, make_route([[2, 2], [1, 4]]))]
    write_log("runs/a", MAZE, make_maze_scalars([1, 0, -1, 1] * 5), routes)
    run_cli(command, "--out", output_path)
    assert Path(output_path).read_bytes().startswith(signature)


def test_command_defaults_to_curves_and_directory_to_runs():
    write_log("runs/a", CLEANRL, make_constant(1.0))
    write_log("other/a", PPO, make_constant(1.0))
    assert get_legend_labels(make_figure().axes[0]) == ["ppo_atari (n=1)"]
    assert get_legend_labels(make_figure("other").axes[0]) == ["cvae (n=1)"]
    assert len(get_legend_labels(make_figure("other", "runs").axes[0])) == 2


def test_script_imports_no_slow_module_for_a_table():
    write_log("runs/a", CLEANRL, make_constant(1.0))
    command = [sys.executable, "-X", "importtime", pr.__file__, "table"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "ppo_atari" in result.stdout
    assert "numpy" in modules
    assert not modules & {"torch", "matplotlib", "scipy.stats"}


@pytest.mark.parametrize(
    "argv, expected_words",
    [
        ("curvs", "curvs curves bars exits paths table"),
        ("curves --x step", "steps episodes"),
        ("curves --smoth 0.1", "--smooth"),
        ("curves --smooth 10", "--smooth"),
        ("curves --ylim 0 inf", "--ylim"),
        ("curves --tag return", RETURN),
        ("curves --pool sed", "sed seed exp_name"),
        ("curves --labels ppo ours", "--labels ppo_atari"),
        ("curves --out a.csv", ".png .pdf .svg"),
        ("table --out a.png", ".md .csv"),
        ("curves missing", "missing"),
        ("curves --out file/a.png", "file"),
        ("bars", "charts/success"),
        ("paths", "route"),
        ("table", "--unfinished"),
    ],
)
def test_invalid_input_exits_with_the_cause_or_the_choices(capsys, argv, expected_words):
    write_log("runs/a", CLEANRL, make_constant(1.0, stop=50))
    Path("file").touch()
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*argv.split())
    message = f"{exit_info.value.code} {capsys.readouterr().err}"
    assert exit_info.value.code
    assert all(word in message for word in expected_words.split())
