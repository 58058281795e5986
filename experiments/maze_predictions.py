"""The maze paper's Figure 7: observations, beside the predictions of the prior and the posterior.

python experiments/maze_predictions.py RUN_DIR --out predictions.png
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from play import load_run, run_cli
from torch import Tensor

import sac_vrnn_curiosity as sac


@torch.no_grad()
def predict_observations(model: sac.VRNN, batch: sac.Batch) -> dict[str, Tensor]:
    """Predict o_t+1 [M, O] from h_t, with z_t from the prior (without o_t) and the posterior."""
    posterior_hidden, _, _ = model(batch)
    previous_action = model.action_in(batch.action.roll(1, 0))
    previous_hidden = batch.get_previous(posterior_hidden)
    latent = torch.normal(*model.prior(previous_hidden, previous_action))
    hiddens = {"prior": model.gru(latent, previous_hidden), "posterior": posterior_hidden}
    action = previous_action[batch.t + 1]
    return {
        name: model.obs_out(torch.cat([hidden[batch.t], action], -1))
        for name, hidden in hiddens.items()
    }


def plot_predictions(
    run_dir: Path, /, out: Path = Path("predictions.png"), steps: int = 10, seed: int = 1
) -> Figure:
    """Play one episode of a maze run and draw its first steps."""
    script, agent = load_run(run_dir)
    env = script.make_env(agent.args)
    if script is not sac or not sac.has_unit_image(env):
        raise sac.RunError(f"{run_dir} is not a maze run of sac_vrnn_curiosity.py")
    torch.manual_seed(seed)
    batch = sac.Batch([sac.collect_episode(env, agent)[0]], [1])
    batch.obs = agent.normalizer(batch.obs)
    rows = {"observed": batch.obs[1:]} | predict_observations(agent.model, batch)
    steps = min(steps, len(batch.t))
    figure = Figure((0.9 * steps + 0.4, 3), layout="constrained")
    for axes, name in zip(figure.subplots(3, steps, squeeze=False), rows, strict=True):
        axes[0].set_ylabel(name)
        for t, ax in enumerate(axes):
            ax.imshow(rows[name][t, :-1].view(env.image_shapes[0])[..., :3].numpy())
            ax.set(xticks=[], yticks=[], title=f"step {t + 1}" if name == "observed" else "")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=150)
    print(f"wrote {out}")
    return figure


if __name__ == "__main__":
    run_cli(plot_predictions)
