"""The CVAE paper's Appendix A: decode a checkpoint's features to frames, and draw Figures 4 and 5.

python experiments/decode_features.py RUN_DIR --out decoded.png
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure, SubFigure
from play import load_run, run_cli
from torch import Tensor, nn

import ppo_cvae_surprise as ppo


@torch.no_grad()
def collect_samples(envs: ppo.TrainingEnvs, agent: Any, rollout_count: int) -> dict[str, Tensor]:
    """For each step: s_t+1's last frame, φ_t+1, its reconstruction, their error and the bonus."""
    cvae, parts = agent.bonus, []
    for _ in range(rollout_count):
        rollout = ppo.collect_rollout(envs, agent, 128)
        action = F.one_hot(rollout.action[:, 0], agent.action_shape[1]).float()
        batch = ppo.Transitions(rollout.obs[:, 0], action, rollout.valid[:, 0])
        context, next_phi, _, _ = cvae.compute_features(batch)
        z_mean, _ = cvae.posterior(torch.cat([context, next_phi], -1)).chunk(2, -1)
        prediction = cvae.decoder(torch.cat([z_mean, context], -1))
        part = {
            "frame": batch.next_obs.view(-1, 84, 84, 4)[..., -1] / 255,
            "phi": next_phi,
            "prediction": prediction,
            "error": 0.5 * (prediction - next_phi).square().mean(-1),
            "bonus": cvae(batch).bonus,
        }
        parts.append({name: values[batch.valid.bool()] for name, values in part.items()})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def fit_decoder(phi: Tensor, frames: Tensor, update_count: int) -> nn.Module:
    """Train two layers, initialized to the mean frame, on real features only."""
    pixel_layer = nn.Linear(512, 84 * 84)
    pixel_layer.weight.data.zero_()
    pixel_layer.bias.data.copy_(frames.mean(0).flatten())
    decoder = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), pixel_layer, nn.Unflatten(1, (84, 84)))
    optimizer = torch.optim.Adam(decoder.parameters(), 3e-4, fused=True)
    for _ in range(update_count):
        indices = torch.randint(len(phi), (64,))
        optimizer.zero_grad()
        F.mse_loss(decoder(phi[indices]), frames[indices]).backward()
        optimizer.step()
    return decoder.requires_grad_(False)


def draw_scatter(figure: SubFigure, samples: dict[str, Tensor]) -> None:
    error, bonus = samples["error"], samples["bonus"]
    correlation = torch.corrcoef(torch.stack([error, bonus]))[0, 1]
    ax = figure.subplots()
    ax.scatter(error.numpy(), bonus.numpy(), s=4, alpha=0.5, color="#0072B2")
    ax.set(xlabel="feature reconstruction error", ylabel="bonus")
    ax.set_title(f"Figure 4 (r = {correlation:.2f})")


def draw_frames(figure: SubFigure, samples: dict[str, Tensor], decoder: nn.Module) -> None:
    ranks = torch.linspace(0, len(samples["bonus"]) - 1, 6).long()
    indices = samples["bonus"].argsort()[ranks]
    decoded = decoder(samples["prediction"][indices])
    top, bottom = figure.subplots(2, 6)
    for column, index in enumerate(indices):
        for ax, image in (top[column], samples["frame"][index]), (bottom[column], decoded[column]):
            ax.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1)
            ax.set(xticks=[], yticks=[])
        bonus, error = samples["bonus"][index], samples["error"][index]
        bottom[column].set_xlabel(f"bonus {bonus:.2g}\nerror {error:.2g}")
    top[0].set_ylabel("frame")
    bottom[0].set_ylabel("decoded prediction")
    figure.suptitle("Figure 5")


def plot_features(
    run_dir: Path, /, out: Path = Path("decoded.png"), rollouts: int = 64, updates: int = 2000
) -> Figure:
    """Train the decoder on `rollouts` × 128 steps, and draw a quarter as many held-out steps."""
    _, agent = load_run(run_dir)
    envs = ppo.TrainingEnvs(agent.args, 1) if agent.args.curiosity == "cvae" else None
    if not (envs and envs.is_atari):
        raise ppo.RunError(f"{run_dir} is not an Atari run with --curiosity cvae")
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(1)
    envs.reset([1])
    training = collect_samples(envs, agent, rollouts)
    held_out = collect_samples(envs, agent, max(1, rollouts // 4))
    decoder = fit_decoder(training["phi"], training["frame"], updates)
    estimates = {
        "mean frame": training["frame"].mean(0),
        "decoded prediction": decoder(held_out["prediction"]),
    }
    for name, estimate in estimates.items():
        error = (estimate - held_out["frame"]).square().mean()
        print(f"squared error per pixel of the {name}: {error:.5f}")
    figure = Figure((12, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2.4))  # type: ignore[misc]
    draw_scatter(left, held_out)
    draw_frames(right, held_out, decoder)
    figure.savefig(out, dpi=130)
    print(f"wrote {out}")
    return figure


if __name__ == "__main__":
    run_cli(plot_features)
