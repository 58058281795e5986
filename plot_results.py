# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "google-crc32c>=1.9.1",
#     "matplotlib>=3.11.2",
#     "numpy>=2.6",
#     "scipy>=1.18.1",
#     "tabulate>=0.10.0",
#     "tensorboard>=2.22",
#     "tyro>=1.0.17",
# ]
# ///
"""Turn directories of TensorBoard logs into the figures and tables of both papers.

    python plot_results.py runs/maze                      # learning curves, in curves.png
    python plot_results.py bars runs/maze --out bars.pdf

Runs are averaged only if they differ in nothing but the seed. The manual is docs/plot_results.md.

Order of this file: Args, run_command, figures and tables, filtering, grouping, statistics, reading.
"""

# ruff: noqa: B905

import csv
import json
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import filterfalse, permutations, zip_longest
from math import ceil, isqrt
from os.path import expanduser, relpath
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any, Literal

import google_crc32c
import numpy as np
import scipy  # loads scipy.special and scipy.stats on first use
import tyro
from tabulate import tabulate
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

if TYPE_CHECKING:  # Matplotlib is imported on first use, so `--help` and `table` start faster
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RETURN_TAG = "charts/episodic_return"
SUCCESS_TAG = "charts/success"
EXIT_TAG = "charts/exit"
STAGE_TAG = "charts/stage"
OLD_RETURN_TAG = "charts/episode_reward"  # RETURN_TAG in early CleanRL logs

Array = np.ndarray
Limits = tuple[float, float] | tuple[()]


@dataclass
class Args:
    """Plot or tabulate the TensorBoard runs under some directories."""

    command: tyro.conf.Positional[str] = "curves"
    """curves, bars, exits, paths or table; may be omitted"""
    dirs: tyro.conf.Positional[tuple[str, ...]] = ()
    """directories to search for runs, at any depth; if omitted, runs/"""
    out: Path | None = None
    """a .png, .pdf or .svg figure, or a .md or .csv table; if omitted, COMMAND.png or stdout"""
    pool: tuple[str, ...] = ()
    """hyperparameters to average over as if they were seeds, such as `mirrored`"""
    labels: dict[str, str] = field(default_factory=dict)
    """pairs of a generated label and its replacement"""
    tag: str = RETURN_TAG
    """curves, table: the scalar to show"""
    x: Literal["steps", "episodes"] | None = None
    """curves: the x-axis; if omitted, steps, unless every run's budget is in episodes"""
    smooth: float = 0.05
    """curves: the width of the trailing mean, as a fraction of the x-axis"""
    show_seeds: bool = False
    """curves: also draw each seed as a thin line"""
    unfinished: bool = False
    """bars, table: also score the runs that have not reached their budget"""
    title: str = ""
    """the figure's title"""
    xlabel: str = ""
    """every panel's x-axis label"""
    ylabel: str = ""
    """every panel's y-axis label"""
    xlim: Limits = ()
    """every panel's x-axis limits"""
    ylim: Limits = ()
    """every panel's y-axis limits"""


def run_command(args: Args) -> None:
    """Validate `args`, load the runs, and write the figure or table."""
    if args.command not in COMMANDS:
        args.dirs += (args.command,)
        args.command = "curves"
    if args.out:
        suffixes = (".md", ".csv") if args.command == "table" else (".png", ".pdf", ".svg")
        check_choices("the suffix of --out", [args.out.suffix.lower()], suffixes)
        args.out = Path(expanduser(args.out))
        args.out.parent.mkdir(parents=True, exist_ok=True)
    if not 0 <= args.smooth <= 1:
        raise InputError("--smooth must be a fraction from 0 to 1")
    if not np.isfinite(args.xlim + args.ylim).all():
        raise InputError("--xlim and --ylim must be finite")

    tags = {args.tag, RETURN_TAG, OLD_RETURN_TAG, SUCCESS_TAG, EXIT_TAG, STAGE_TAG}
    runs = load_runs(args.dirs or ("runs",), tags)
    keys = {key for run in runs for key in run.config}
    check_choices("--pool", args.pool, keys - {"env_id"} | {"env_kwargs"})
    if args.command != "curves":
        runs = [stage for run in runs for stage in split_stages(run)]
    if args.command == "table":
        return write_table(runs, args)

    import matplotlib

    output_path = args.out or args.command + ".png"
    with matplotlib.rc_context(STYLE):
        figure = COMMANDS[args.command](runs, args)
        figure.suptitle(args.title)
        for name in "xlabel", "ylabel", "xlim", "ylim":
            if value := getattr(args, name):
                matplotlib.artist.setp(figure.axes, name, value)
        figure.savefig(output_path, dpi=200, bbox_inches="tight")
    print("wrote", output_path)


class InputError(Exception):
    """The arguments or the logs cannot produce the requested output."""


@dataclass
class Run:
    """One training run, one stage of it, or the part of it in one event file."""

    directory: Path
    config: dict[str, str]  # the hyperparameters
    scalars: dict[str, Array]  # tag -> points with the fields "step" (ascending) and "value"
    routes: dict[int, str]  # step -> JSON
    wall_time: float = 0  # of the last event
    purge_step: int = 0  # positive if the writer declared the step that it resumed at


@dataclass
class Group:
    """The seeds of one configuration."""

    label: str
    style_index: int  # equal labels have equal indices in all panels
    runs: Runs


type Runs = list[Run]


# Figures and tables

STYLE: Any = {
    "text.parse_math": False,  # a `$` in a label is literal
    # The palette of Okabe and Ito, then Paul Tol's muted palette; both are colorblind-safe.
    "axes.prop_cycle": """cycler(color=["#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9",
        "#CC79A7", "#000000", "#F0E442", "#332288", "#882255", "#999933", "#44AA99", "#AA4499"])""",
    "axes.formatter.limits": (-4, 4),  # six-digit tick labels would overlap
    "font.size": 9,
    "lines.markersize": 4,
    "figure.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # many publishers reject the default Type 3 fonts
}


def plot_curves(runs: Runs, args: Args) -> Figure:
    """Plot `args.tag` during training: a panel for each environment, a curve for each group."""
    runs = filter_by_tag(runs, args.tag)
    # With a budget in episodes, seeds that learn take fewer steps, so a step axis would end with
    # the failures alone.
    unit = args.x or get_budget_unit(*runs)
    if args.x == "episodes":
        runs = filter_by_tag(runs, RETURN_TAG)
    panels = group_runs(runs, args)
    legend_height = 0.3 * max(map(len, panels.values()))
    figure = make_figure(panels, width=4.8, height=3.3 + legend_height)
    for ax, groups in zip(figure.axes, panels.values()):
        lengths = [max(get_length(run, unit) for run in group.runs) for group in groups]
        window = max(args.smooth, 0.003) * max(lengths)  # at least a grid cell: every value counts
        for group, length in zip(groups, lengths):
            grid = np.linspace(0, length, 401)
            curves = [smooth_scalar(run, args.tag, unit, grid, window) for run in group.runs]
            draw_curve(ax, grid, np.ma.masked_invalid(curves), group, args)
        ax.set(xlabel=unit, ylabel=args.tag)
        ax.legend(loc="upper left", bbox_to_anchor=(0, -0.18))
    figure.supxlabel(
        "Smoothed mean of n seeds, with a 95% t interval.\nDotted: fewer seeds, no interval."
    )
    return figure


def draw_curve(ax: Axes, grid: Array, curves: Any, group: Group, args: Args) -> None:
    """Draw the mean of the masked array `curves` [seeds, grid], and its 95% t interval."""
    seed_counts = curves.count(axis=0)
    mean = curves.mean(axis=0)
    standard_error = curves.std(axis=0, ddof=1) / np.sqrt(seed_counts)
    half_width = standard_error * scipy.special.stdtrit(seed_counts - 1, 0.975)
    # The seeds that last longest are a biased sample, so they get no solid line and no band.
    full_mean = np.ma.masked_where(seed_counts < max(seed_counts), mean)
    band = full_mean + half_width * [[-1], [1]]  # [2, grid]
    if 0 <= curves.min() <= curves.max() <= 1:  # a rate
        band = band.clip(0, 1)

    color = f"C{group.style_index}"
    marker = "os^Dv*P"[group.style_index % 7]
    # The leading space keeps a label that starts with "_" in the legend.
    label = " " + fill(group.label, 48) + format_seed_count(seed_counts)
    ax.plot(grid, mean, ":", color=color)
    ax.plot(grid, full_mean, marker + "-", color=color, label=label, markevery=40)
    ax.fill_between(grid, *band, facecolor=color, alpha=0.15)
    if args.show_seeds:
        ax.plot(grid, curves.T, color=color, linewidth=0.4, alpha=0.5)


def plot_bars(runs: Runs, args: Args) -> Figure:
    """Plot each group's final correct-exit rate, without and with traps."""
    panels = group_runs(filter_finished(runs, SUCCESS_TAG, args), args, "traps")
    figure = make_figure(panels, width=2.5 + max(map(len, panels.values())), height=3.8)
    for ax, groups in zip(figure.axes, panels.values()):
        for index, group in enumerate(groups):
            draw_bars(ax, index, group.runs, args)
        ax.set_xticks(range(len(groups)), [fill(group.label, 16) for group in groups])
        ax.set(ylabel="correct-exit rate, last ten episodes", ylim=(-0.08, 1.12))
    if "traps" not in args.pool:
        draw_shared_legend(figure)
    figure.supxlabel(
        "Mean of n seeds, with a 99% Clopper-Pearson interval.\n* Lower with traps, p ≤ 0.01."
    )
    return figure


def draw_bars(ax: Axes, index: int, runs: Runs, args: Args) -> None:
    """Draw one group's bars around x = `index`."""
    rates = defaultdict(list)
    for run in runs:
        traps = has_traps(run) and "traps" not in args.pool
        rates[traps].append(run.scalars[SUCCESS_TAG]["value"][-10:].mean())
    for traps, sample in rates.items():
        x = index + (0.4 * traps - 0.2) * (len(rates) - 1)
        label, color = ("traps", "#E69F00") if traps else ("no traps", "#56B4E9")
        ax.bar(x, np.mean(sample), width=0.38, color=color, hatch="//" * traps, label=label)
        ax.text(x, -0.06, f"n={len(sample)}", ha="center", fontsize=7)
        if len(sample) > 1:
            ax.plot([x, x], compute_rate_interval(sample), "k_-")
    if is_significant_drop(rates[False], rates[True]):
        ax.text(index, 1.02, "*", fontsize=14)


def plot_exits(runs: Runs, args: Args) -> Figure:
    """Plot the fraction of each group's seeds that take each exit, episode by episode."""
    runs = filter_by_tag(filter_by_tag(runs, EXIT_TAG), SUCCESS_TAG)
    figure, groups = make_group_figure(runs, args)
    for ax, group in zip(figure.axes, groups):
        episodes = zip_longest(*map(get_outcomes, group.runs), fillvalue=np.nan)
        outcomes = np.ma.masked_invalid(list(episodes))  # [episodes, seeds]
        bottom = 0
        for outcome in np.unique(outcomes.compressed().astype(int)):
            label, color = OUTCOME_STYLES.get(outcome, (f"wrong exit {outcome}", f"C{outcome}"))
            top = np.mean(outcomes <= outcome, axis=1)
            ax.stairs(top, baseline=bottom, fill=True, color=color, label=label)
            bottom = top
        seed_count = format_seed_count(outcomes.count(axis=1))
        ax.set(xlabel="episode", ylabel="share of agents" + seed_count)
    draw_shared_legend(figure)
    return figure


OUTCOME_STYLES = {-2: ("correct exit", "0.88"), -1: ("no exit", "0.45")}


def get_outcomes(run: Run) -> list:
    """Return each episode's outcome: a key of OUTCOME_STYLES, or the index of a wrong exit."""
    episodes = zip(run.scalars[EXIT_TAG]["value"], run.scalars[SUCCESS_TAG]["value"])
    return [-2 if success else exit_index for exit_index, success in episodes]


def plot_paths(runs: Runs, args: Args) -> Figure:
    """Plot each seed's last trajectory over its maze."""
    runs = filter_runs(runs, lambda run: run.routes, "has logged no route")
    figure, groups = make_group_figure(runs, args)
    for ax, group in zip(figure.axes, groups):
        routes = [json.loads(run.routes[max(run.routes)]) for run in group.runs]
        layout = routes[0]["layout"]
        draw_maze(ax, layout, traps=any(map(has_traps, group.runs)))
        for route in routes:
            if route["layout"] != layout:
                raise InputError("runs with different layouts cannot be pooled")
            rows, columns = np.transpose(route["positions"])
            if route["mirrored"]:
                columns = max(map(len, layout)) - 1 - columns
            ax.plot(columns, rows, ".-", color="#0072B280", markevery=[-1])
        ax.xaxis.set_inverted(all(route["mirrored"] for route in routes))
        ax.set_title(ax.get_title() + f" (n={len(routes)})")
    return figure


def draw_maze(ax: Axes, layout: list, traps: bool) -> None:
    symbols = {"O": "✓", "X": "✗", "S": "S", "?": "?" * traps}
    for row, line in enumerate(layout):
        for column, cell in enumerate(line):
            color = "0.75" if cell in "#?" else "none"
            ax.bar(column, height=1, width=1, bottom=row - 0.5, color=color)
            ax.text(column, row, symbols.get(cell, ""), ha="center", va="center")
    ax.set(yinverted=True, aspect="equal")
    ax.axis("off")


def write_table(runs: Runs, args: Args) -> None:
    """Write the mean and sample standard deviation of each group's final scores."""
    runs = filter_finished(runs, args.tag, args)
    runs = filter_runs(runs, lambda run: get_last_tenth(run, args.tag).size, "has no recent value")
    header = "environment", "agent", "seeds"
    csv_rows: Any = [[*header, "mean", "std"]]
    text_rows = []
    for env_id, groups in group_runs(runs, args).items():
        for group in groups:
            scores = [get_last_tenth(run, args.tag).mean() for run in group.runs]
            moments = [np.mean(scores)]
            if len(scores) > 1:
                moments.append(np.std(scores, ddof=1))
            cells = env_id, group.label, str(len(scores))
            # The quote stops a spreadsheet from evaluating a cell as a formula.
            quoted = [re.sub(r"^(?=[-+=@\s])", "'", cell) for cell in cells]
            csv_rows.append([*quoted, *moments, ""][:5])
            precision = ".2g" if 0 < abs(moments[0]) < 0.1 else ".2f"
            score = " ± ".join(format(moment, precision) for moment in moments)
            text_rows.append([*map(escape_markdown, cells), score])
    text = tabulate(
        text_rows, [*header, escape_markdown(args.tag)], tablefmt="github", disable_numparse=True
    )
    if not args.out:
        return print(text)
    with args.out.open("w", newline="", encoding="utf-8") as file:
        if args.out.suffix.lower() == ".csv":
            csv.writer(file).writerows(csv_rows)
        else:
            print(text, file=file)


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would interpret; `_` inside a word is literal."""
    return re.sub(r"(?=[\\|*`$<&~]|(?<![^\W_])_|(?<=\])\()", r"\\", text)


def make_figure(titles: Collection, width: float, height: float) -> Figure:
    """Return a figure with a panel of `width` by `height` inches for each of `titles`."""
    from matplotlib.figure import Figure

    row_count = isqrt(len(titles))
    column_count = ceil(len(titles) / row_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    for index, title in enumerate(titles, start=1):
        figure.add_subplot(row_count, column_count, index, title=title)
    return figure


def make_group_figure(runs: Runs, args: Args) -> tuple:
    """Return a figure with a panel for each group, and the groups in the order of its axes."""
    groups: list = sum(group_runs(runs, args).values(), [])
    titles = [fill(g.runs[0].config["env_id"], 42) + "\n" + fill(g.label, 32) for g in groups]
    return make_figure(titles, width=3.1, height=2.8), groups


def draw_shared_legend(figure: Figure) -> None:
    """Draw one legend for the bars or areas of all panels, with each label once."""
    handles = {h.get_label(): h for ax in figure.axes for h in ax.get_legend_handles_labels()[0]}
    figure.legend(handles=handles.values(), loc="outside right center")


def format_seed_count(counts: Array) -> str:
    """Return " (n=5)", or " (n=5→4)" if the last of `counts` is below their maximum."""
    return f" (n={max(counts)}→{counts[-1]})".replace(f"→{max(counts)})", ")")


COMMANDS: Any = {
    "curves": plot_curves,
    "bars": plot_bars,
    "exits": plot_exits,
    "paths": plot_paths,
    "table": write_table,
}


# Filtering. Every run that is dropped is named in a warning.


def filter_runs(runs: Runs, predicate: Callable, reason: str, hint: str = "") -> Runs:
    """Return the `runs` that satisfy `predicate`. `reason` describes those that do not."""
    accepted = list(filter(predicate, runs))
    if not accepted:
        raise InputError("every run " + reason + hint)
    for run in filterfalse(predicate, runs):
        warn("skipping", run.directory, "in", run.config["env_id"], "because it", reason)
    return accepted


def filter_by_tag(runs: Runs, tag: str) -> Runs:
    hint = f". The tags are {sorted({name for run in runs for name in run.scalars})}"
    runs = filter_runs(runs, lambda run: tag in run.scalars, "lacks the tag " + tag, hint)
    for run in runs:
        if not np.isfinite(run.scalars[tag]["value"]).all():
            warn(run.directory, "has NaN or infinite values of", tag)
    return runs


def filter_finished(runs: Runs, tag: str, args: Args) -> Runs:
    """Return the `runs` that have `tag` and, unless `args.unfinished`, reached their budget."""
    runs = filter_by_tag(runs, tag)
    if args.unfinished:
        return runs
    return filter_runs(runs, is_finished, "is unfinished; --unfinished includes such runs")


def is_finished(run: Run) -> bool:
    if get_budget_unit(run) == "episodes":
        return get_length(run, "episodes") >= get_number(run, "total_episodes")
    budget = get_number(run, "total_timesteps")
    rollout_size = get_number(run, "num_envs") * get_number(run, "num_steps")
    # The budget is rounded down to whole rollouts. Without rollouts, logging may stop 1% early.
    return budget - get_length(run) < (rollout_size or budget / 100 + 1)


def check_choices(name: str, values: Collection, choices: Collection) -> None:
    if invalid := set(values).difference(choices):
        raise InputError(f"{name} must be one of {sorted(choices)}, not {invalid}")


def warn(*words: object) -> None:
    print("warning:", *words, file=sys.stderr)


# Grouping

# These do not affect learning, or (the last two) CleanRL derives them from other hyperparameters.
IGNORED_HYPERPARAMETERS = """run_dir cuda num_threads compile bfloat16 checkpoint_every track
    wandb_project_name wandb_entity capture_video torch_deterministic save_model upload_model
    hf_entity prod_mode minibatch_size num_iterations""".split()
ACRONYMS = {  # "alpha curiosity": the maze paper's Table 1, then our control
    "0.0 none": "N",
    "None none": "E",
    "0.0 prediction_error": "P",
    "None prediction_error": "EP",
    "0.0 hidden_state": "H",
    "None hidden_state": "EH",
    "None constant": "E+constant",
}


def group_runs(runs: Runs, args: Args, *pooled_keys: str) -> dict[str, list[Group]]:
    """Group and label the `runs` that differ only in the seed, `args.pool` and `pooled_keys`.

    Return the groups of each environment: the maze paper's agents first, then in numeric order.
    """
    seeds = defaultdict(list)
    for run in runs:
        seeds[get_config_items(run, "seed", *args.pool, *pooled_keys)].append(run)
    configs = list(map(dict, seeds))
    varying_keys = find_varying_keys(configs)
    names = [(config["env_id"], *make_label(config, varying_keys)) for config in configs]

    panels = defaultdict(list)
    style_indices: dict = {}
    for name, members in sorted(zip(names, seeds.values()), key=lambda x: split_numbers(str(x[0]))):
        env_id, _, label = name
        if names.count(name) > 1:
            label += ", source_hash=" + members[0].config.get("source_hash", "none")
        style_index = style_indices.setdefault(label, len(style_indices))
        panels[env_id].append(Group(args.labels.get(label, label), style_index, members))
    check_choices("a label in --labels", args.labels, style_indices)
    return panels


def get_config_items(run: Run, *ignored_keys: str) -> tuple:
    """Return the sorted hyperparameters that affect learning, without `ignored_keys`."""
    ignored = {*IGNORED_HYPERPARAMETERS, *ignored_keys}
    items = sorted(run.config.items())
    return tuple((key, value) for key, value in items if not {key, key.split(".")[0]} & ignored)


def find_varying_keys(configs: list) -> dict:
    """Map each exp_name to the keys that its labels show: those that vary in one environment."""
    keys: dict = defaultdict(set)
    for config, other in permutations(configs, 2):
        changed = {key for key in config if config[key] != other.get(key)}
        if "exp_name" in changed:
            changed = {"exp_name"}
        elif "env_id" in changed:
            changed &= {"curiosity"}
        elif config.get("source_hash") != other.get("source_hash"):
            changed &= other.keys()  # a flag that one version of the script lacks is no difference
        keys[config.get("exp_name")] |= changed
    return keys


def make_label(config: dict, varying_keys: dict) -> tuple:
    """Return the agent's index in the maze paper's order, and the label of `config`."""
    name = config.get("exp_name")
    keys = varying_keys[name]
    acronym = get_acronym(config)
    parts = [name if "exp_name" in keys else "", acronym]
    keys = keys - {"exp_name", "source_hash"}
    if acronym:
        keys -= {"alpha", "curiosity"}
    parts += [key + "=" + config[key] for key in config if key in keys]
    label = ", ".join(filter(None, parts)) or config.get("curiosity", name) or "unnamed"
    return [*ACRONYMS.values(), ""].index(acronym), label


def get_acronym(config: dict) -> str:
    """Return the maze paper's name for a SAC agent, or "" if it has none."""
    curiosity = config.get("curiosity", "")
    if curiosity != "none" and "0.0" in map(config.get, ["eta", "target_curiosity"]):
        return ""  # a bonus with zero weight is not the paper's P or H
    return ACRONYMS.get(config.get("alpha", "") + " " + curiosity, "")


def split_numbers(text: str) -> list:
    """Split `text` into alternating strings and floats, which sort in numeric order."""
    parts: list = re.split(r"((?:(?<==)-)?\d+\.?\d*(?:e[-+]?\d+)?)", text)
    parts[1::2] = map(float, parts[1::2])
    return parts


def split_stages(run: Run) -> Iterator[Run]:
    """Yield one run for each stage that a run through several mazes has reached, or else `run`."""
    budgets = run.config.get("total_episodes", "").split()
    if len(budgets) < 2 or STAGE_TAG not in run.scalars:
        yield run
        return
    env_ids = run.config["env_id"].replace("DuckMaze/", "").split()
    last_steps = {int(index): step for step, index in run.scalars[STAGE_TAG].tolist()}
    for index, last_step in last_steps.items():
        names = env_ids.copy()
        names[index] = f"[{env_ids[index]}]"
        stage = deepcopy(run)
        crop_run(stage, after=last_steps.get(index - 1, -1), until=last_step)
        stage.config["env_id"] = f"Stage {index + 1}: " + " → ".join(names)
        stage.config["total_episodes"] = " ".join(budgets[: index + 1])  # later ones have no effect
        yield stage


def crop_run(run: Run, after: float, until: float) -> None:
    """Keep only the scalars and routes of `run` with `after` < step <= `until`."""
    scalars = {}
    for tag, points in run.scalars.items():
        start, stop = points["step"].searchsorted([after, until], side="right")
        if start < stop:
            scalars[tag] = points[start:stop]
    run.scalars = scalars
    run.routes = {step: route for step, route in run.routes.items() if after < step <= until}


def has_traps(run: Run) -> bool:
    return run.config.get("traps") == "True"


def get_number(run: Run, key: str) -> float:
    """Return the last number in a hyperparameter's value, or 0 if there is none."""
    return split_numbers("0 " + run.config.get(key, ""))[-2]


# Statistics. The sample unit is always the seed: the episodes of one run are not independent.


def get_budget_unit(*runs: Run) -> str:
    in_episodes = all(get_number(r, "total_episodes") and RETURN_TAG in r.scalars for r in runs)
    return "episodes" if in_episodes else "steps"


def get_length(run: Run, unit: str = "steps") -> float:
    if unit == "episodes":
        return len(run.scalars[RETURN_TAG])
    return max((points["step"][-1] for points in run.scalars.values()), default=-1)


def get_times(run: Run, tag: str, unit: str) -> Array:
    """Return the step, or the episode number, of each value of `tag`."""
    steps = run.scalars[tag]["step"]
    if unit == "episodes":
        return run.scalars[RETURN_TAG]["step"].searchsorted(steps, side="right")
    return steps


def get_last_tenth(run: Run, tag: str) -> Array:
    """Return the values of `tag` in the last tenth of `run`, in the unit of its budget."""
    unit = get_budget_unit(run)
    return run.scalars[tag]["value"][get_times(run, tag, unit) > 0.9 * get_length(run, unit)]


def smooth_scalar(run: Run, tag: str, unit: str, grid: Array, window: float) -> Array:
    """Return the mean of `tag` over the `window` before each `grid` point; NaN outside the run."""
    times = get_times(run, tag, unit)
    window_ends = grid.clip(max=get_length(run, unit))
    starts = times.searchsorted(window_ends - window)
    stops = times.searchsorted(window_ends, side="right")
    values = run.scalars[tag]["value"]
    means = [values[start:stop].mean() for start, stop in zip(starts, stops) if start < stop]
    return np.interp(grid, window_ends[starts < stops], means, left=np.nan, right=np.nan)


def compute_rate_interval(rates: list) -> tuple:
    """Return the bounds of a 99% Clopper-Pearson interval, with one trial for each seed.

    A t interval would have zero width if all `rates` were equal.
    """
    successes = sum(rates)
    failures = len(rates) - successes
    low = scipy.special.betaincinv(successes, failures + 1, 0.005) if successes else 0
    high = scipy.special.betaincinv(successes + 1, failures, 0.995) if failures else 1
    return low, high


def is_significant_drop(before: list, after: list) -> bool:
    """Return whether the mean falls at the 1% level, by a one-sided permutation test."""
    if min(len(before), len(after)) < 2:
        return False
    # The pooled sum is fixed, so the first mean orders permutations as the difference does.
    result = scipy.stats.permutation_test(
        (before, after), lambda first, _, axis: first.mean(axis), alternative="greater", rng=0
    )
    return result.pvalue <= 0.01


# Reading

# These may change when a run is resumed.
MUTABLE_HYPERPARAMETERS = "total_timesteps total_episodes max_episode_steps source_hash".split()


def load_runs(directories: tuple, tags: set | None = None) -> Runs:
    """Load the runs under `directories`.

    If `tags` is given, every other scalar keeps only its first and last point, to bound memory.
    """
    paths = set()
    for directory in directories:
        matches = Path(expanduser(directory)).rglob("*.tfevents.*", recurse_symlinks=True)
        files = set(map(Path.resolve, matches))
        if not files:
            raise InputError(f"no event files under {directory}. The commands are {[*COMMANDS]}")
        paths |= files
    segments = [read_event_file(path, tags) for path in paths]
    directory_runs: dict = defaultdict(list)
    for segment in sorted(segments, key=lambda run: (run.directory, run.wall_time)):
        siblings = directory_runs[segment.directory]
        if not any(merge_segment(run, segment) for run in reversed(siblings)):
            siblings.append(segment)
    runs: Runs = sum(directory_runs.values(), [])
    originals: dict = {}
    for run in runs:
        normalize_run(run)
        original = originals.setdefault(get_config_items(run), run)
        if original is not run and "seed" in run.config:
            warn(run.directory, "repeats the seed and hyperparameters of", original.directory)
    return filter_runs(runs, lambda run: run.scalars, "has logged no scalars")


def merge_segment(run: Run, segment: Run) -> bool:
    """If the event file `segment` resumes `run`, append it to `run` and return True."""
    steps = (points["step"][0] for points in segment.scalars.values())
    first_step = segment.purge_step or int(min(steps, default=0))
    items = get_config_items(segment, *MUTABLE_HYPERPARAMETERS * (first_step > 1))
    if any(run.config.get(key, value) != value for key, value in items):
        return False
    if not segment.purge_step:  # then only a late first step indicates a resume
        if first_step <= get_length(run) / 4:
            return False
        warn("assuming that", run.directory, "was resumed at step", first_step)

    crop_run(run, after=-1, until=first_step - 1)  # the newer values win
    if segment.scalars:  # otherwise it stopped before any step, and its budget had no effect
        key = "total_episodes" if "total_episodes" in run.config else "total_timesteps"
        budget = run.config.get(key)
        run.config |= segment.config
        is_annealed = "True" in (run.config.get("anneal_lr"), run.config.get("anneal_bonus"))
        if is_annealed and budget and budget != run.config[key]:
            run.config[f"budget_before_step_{first_step}"] = budget  # it shaped the schedule
    for tag, points in segment.scalars.items():
        run.scalars[tag] = np.append(run.scalars.get(tag, points[:0]), points)
    run.routes |= segment.routes
    return True


def normalize_run(run: Run) -> None:
    """Give equivalent spellings one form, and name the runs that log no hyperparameters."""
    config = run.config
    if not config:  # Stable-Baselines3 writes an experiment's seeds to PARENT/PPO_1, PARENT/PPO_2
        config["exp_name"] = re.sub(r"_\d+$", "", run.directory.name)
    env_id = config.get("env_id") or config.pop("gym_id", "")  # early CleanRL: gym_id
    if "curiosity" in config and "source_hash" not in config:
        # Version 0.1 of our scripts ran ALE/Game-v5 without sticky actions.
        env_id = re.sub(r"^ALE/(\w+)-v5$", r"\1", env_id)
    config["env_id"] = env_id.removesuffix("NoFrameskip-v4") or relpath(run.directory.parent)
    with suppress(KeyError, ValueError, AttributeError):  # absent, or not a JSON object
        for key, value in json.loads(config["env_kwargs"]).items():
            if key in ("traps", "mirrored"):
                config[key] = str(bool(value))
            else:
                config["env_kwargs." + key] = repr(value)
        del config["env_kwargs"]
    if OLD_RETURN_TAG in run.scalars:
        run.scalars.setdefault(RETURN_TAG, run.scalars[OLD_RETURN_TAG])


def read_event_file(path: Path, tags: set | None) -> Run:
    run = Run(path.parent, {}, {}, {})
    buffers: Any = defaultdict(lambda: array("d"))  # tag -> step, value, step, value, ...
    for event in read_events(path):
        run.wall_time = event.wall_time
        if event.session_log.status == event.session_log.START:
            run.purge_step = event.step
        for value in event.summary.value:
            tensor = value.tensor
            if tensor.string_val:
                read_text(run, value, event.step)
            elif value.HasField("simple_value") or tensor.dtype and not tensor.tensor_shape.dim:
                buffer = buffers[value.tag]
                if tags and value.tag not in tags:
                    del buffer[2:]
                number = make_ndarray(tensor) if tensor.dtype else value.simple_value
                buffer.extend((event.step, number))
    for tag, buffer in buffers.items():
        points = np.frombuffer(buffer, dtype=[("step", float), ("value", float)])
        steps = points["step"]
        if (steps[1:] < steps[:-1]).any():  # sorting copies, so it is skipped where possible
            points = points[steps.argsort(stable=True)]
        run.scalars[tag] = points
    return run


def read_text(run: Run, value: Any, step: int) -> None:
    """Store the text summary `value` in `run` if it is a hyperparameter table or a maze route."""
    name = value.tag.removesuffix("/text_summary")
    text = value.tensor.string_val[0].decode(errors="replace")
    if name == "hyperparameters":
        rows = re.findall(r"(?ms)^\|([^|\n]+)\|(.*?)\|$", text.replace(r"\|", "|"))
        run.config = dict(rows[2:])  # after the header and the delimiter row
    elif name == "route":
        with suppress(ValueError):
            match json.loads(text):
                case {"layout": [str(), *_], "mirrored": _, "positions": [[_, _], *_]}:
                    run.routes[step] = text
                    return
        warn("ignoring a `route` text that is not a maze route in", run.directory)


def read_events(path: Path) -> Iterator:
    """Yield the events of a TFRecord file, up to the first record with a wrong checksum.

    TensorBoard's own reader computes the checksums in Python, which is several times slower.
    """
    with path.open("rb") as file:
        while header := file.read(8):
            if file.read(4) == compute_checksum(header):
                record = file.read(int.from_bytes(header, "little"))
                if file.read(4) == compute_checksum(record):
                    yield Event.FromString(record)
                    continue
            return warn(path, "is truncated or corrupt; using its valid part")


def compute_checksum(data: bytes) -> bytes:
    """Return TFRecord's masked CRC-32C of `data`."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")


def main() -> None:
    try:
        run_command(tyro.cli(Args))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
