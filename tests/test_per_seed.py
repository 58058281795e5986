import csv
from pathlib import Path

import numpy as np
import per_seed
import pytest
from test_plot_results import MAZE, PPO, make_constant, make_maze_scalars, write_log

from plot_results import InputError


@pytest.fixture(autouse=True)
def change_to_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def update_rows(directory):
    per_seed.main([Path(directory)], Path("rows.csv"))
    with open("rows.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_episode_budget_row():
    write_log("runs/a", MAZE | {"total_episodes": 30}, make_maze_scalars([0] * 5 + [1] * 24 + [0]))
    (row,) = update_rows("runs")
    assert row == {
        "run": "runs/a",
        "environment": "DuckMaze/T-v0",
        "agent": "EH",
        "traps": "False",
        "mirrored": "False",
        "seed": "1",
        "steps": "150",
        "return_last_tenth": "0.667",
        "success_last_ten": "0.9",
        "settled_after": "23",
    }


def test_step_budget_row():
    write_log("a", PPO | {"total_timesteps": 200}, make_maze_scalars([0] * 5 + [1] * 34 + [0]))
    (row,) = update_rows("a")
    assert row["agent"] == "cvae"
    assert row["success_last_tenth"] == "0.75"
    assert row["settled_at_step"] == "115"


def test_rows_accumulate_without_duplicates():
    staged = MAZE | {"env_id": "DuckMaze/T-v0 DuckMaze/DoubleT-v0", "total_episodes": "2 1"}
    write_log("sac", staged, make_maze_scalars([1, 1, 0], stages=[0, 0, 1]))
    write_log("=ppo", PPO, make_constant(2.0))
    for directory in "sac", "=ppo", "sac", "=ppo":
        rows = update_rows(directory)
    assert [(row["run"], row["steps"], row["return_last_tenth"]) for row in rows] == [
        ("'=ppo", "100", "2.000"),
        ("sac", "10", "1.000"),
        ("sac", "15", "0.000"),
    ]


def test_unfinished_run_is_skipped_with_a_warning(capsys):
    write_log("finished", PPO, make_constant(1.0))
    write_log("stopped", PPO | {"seed": 2}, make_constant(1.0, stop=50))
    assert [row["run"] for row in update_rows(".")] == ["finished"]
    assert "stopped" in capsys.readouterr().err
    with pytest.raises(InputError, match="every run is unfinished"):
        update_rows("stopped")


def test_unrelated_csv_is_not_overwritten():
    write_log("a", PPO, make_constant(1.0))
    Path("rows.csv").write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match="lacks the columns"):
        update_rows("a")
    assert Path("rows.csv").read_text() == "x,y\n1,2\n"


@pytest.mark.parametrize(
    "successes, expected",
    [([0] * 5 + [1] * 30, 22), ([1, 1, 1, 1, 0] * 20, None), ([1] * 17, None), ([1] * 18, 17)],
)
def test_agent_settles_at_18_successes_in_20_episodes(successes, expected):
    assert per_seed.find_settled_index(np.array(successes)) == expected


def test_a_positive_minigrid_return_is_a_success():
    write_log("a", PPO | {"env_id": "MiniGrid-DoorKey-8x8-v0"}, make_constant(0.25))
    (row,) = update_rows("a")
    assert (row["return_last_tenth"], row["success_last_tenth"]) == ("0.250", "1.00")
