"""Write one CSV row for each finished run, or stage of a run, under some directories.

    python experiments/per_seed.py runs/biased --out experiments/results/biased_maze.csv

Rows already in the file are kept, except those of the same run directory and environment.
"""

import csv
import os
import re
import sys
from pathlib import Path

import numpy as np
import tyro

from plot_results import (
    RETURN_TAG,
    SUCCESS_TAG,
    InputError,
    Run,
    filter_runs,
    get_acronym,
    get_budget_unit,
    get_last_tenth,
    get_length,
    is_finished,
    load_runs,
    split_stages,
)

# An agent has settled once SETTLED_SUCCESSES of its last SETTLED_WINDOW episodes succeeded.
SETTLED_WINDOW = 20
SETTLED_SUCCESSES = 18


def main(dirs: list[Path], /, out: Path) -> None:
    """Add the finished runs under DIRS to the CSV file OUT."""
    rows = read_rows(out) if out.exists() else []
    runs = load_runs(tuple(dirs))
    stages = [stage for run in runs for stage in split_stages(run)]
    rows += map(make_row, filter_runs(stages, is_finished, "is unfinished"))

    newest_rows = {(row["run"], row["environment"]): row for row in rows}
    columns = dict.fromkeys(column for row in rows for column in row)
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(newest_rows[key] for key in sorted(newest_rows))


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames and not {"run", "environment"} <= set(reader.fieldnames):
            raise InputError(f"--out {path} exists and lacks the columns run and environment")
        return list(reader)


def make_row(run: Run) -> dict[str, str]:
    config = run.config
    names = {
        "run": Path(os.path.relpath(run.directory)).as_posix(),
        "environment": config["env_id"],
        "agent": get_acronym(config) or config.get("curiosity", config.get("exp_name", "")),
    }
    # The quote stops a spreadsheet from evaluating a cell as a formula.
    row = {column: re.sub(r"^(?=[-+=@\s])", "'", name) for column, name in names.items()}
    row |= {key: config.get(key, "") for key in ("traps", "mirrored", "seed")}
    row["steps"] = f"{get_length(run):.0f}"
    row["return_last_tenth"] = format_last_tenth(run, RETURN_TAG, ".3f")
    if config["env_id"].startswith("MiniGrid-") and RETURN_TAG in run.scalars:
        successes = run.scalars[RETURN_TAG].copy()  # MiniGrid rewards only the goal
        successes["value"] = successes["value"] > 0
        run.scalars[SUCCESS_TAG] = successes
    if SUCCESS_TAG in run.scalars:
        row |= make_success_columns(run)
    return row


def make_success_columns(run: Run) -> dict[str, str]:
    """Return the final success rate and the settling time, in the unit of the run's budget."""
    points = run.scalars[SUCCESS_TAG]
    settled_index = find_settled_index(points["value"])
    if get_budget_unit(run) == "episodes":
        return {
            "success_last_ten": f"{points['value'][-10:].mean():.1f}",
            "settled_after": "" if settled_index is None else str(settled_index + 1),
        }
    return {
        "success_last_tenth": format_last_tenth(run, SUCCESS_TAG, ".2f"),
        "settled_at_step": "" if settled_index is None else f"{points['step'][settled_index]:.0f}",
    }


def find_settled_index(successes: np.ndarray) -> int | None:
    """Return the index of the episode in which the agent settles, or None if it never does."""
    window_sums = np.convolve(successes, np.ones(SETTLED_WINDOW))[: len(successes)]
    indices = np.flatnonzero(window_sums >= SETTLED_SUCCESSES)
    return int(indices[0]) if indices.size else None


def format_last_tenth(run: Run, tag: str, format_spec: str) -> str:
    """Return the mean of `tag` in the last tenth of `run`, or "" if it has no value there."""
    values = get_last_tenth(run, tag) if tag in run.scalars else np.empty(0)
    return format(values.mean(), format_spec) if values.size else ""


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
