"""Train the maze agent with one part replaced by that of the authors' code.

The flags after the ablation's name are the script's own.

python experiments/ablations.py weighted-replay --traps --seed 101
"""

import sys
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import sac_vrnn_curiosity as sac


def compute_one_sided_prior_loss(action: Tensor) -> Tensor:
    """Speed is cheap only while turning right."""
    turn, speed = action.unbind(-1)
    return 0.5 * (turn.square() + (speed - turn).square())


def sample_batch_by_length(agent: sac.Agent) -> sac.Batch:
    """A step of a 30-step episode is trained on ten times as often as one of a 3-step episode."""
    lengths = torch.tensor([len(episode.obs) - 1.0 for episode in agent.replay])
    batch_size = min(agent.args.batch_size, len(agent.replay))
    draw_counts = Counter(torch.multinomial(lengths, batch_size, replacement=True).tolist())
    batch = sac.Batch([agent.replay[index] for index in draw_counts], list(draw_counts.values()))
    batch.obs = agent.normalizer(batch.obs)
    return batch


def compute_q_with_fresh_history(
    critic: sac.Critic, batch: sac.Batch, policy_action: Tensor
) -> list[Tensor]:
    """Each policy action follows other policy actions, which the observations do not reflect."""
    obs = critic.norm(critic.obs_in(batch.obs))
    q_values = []
    for action in batch.action, policy_action:
        inputs = torch.cat([obs, critic.action_in(action)], -1)
        (hidden,) = batch.unroll(lambda padded: critic.gru(padded)[:1], inputs)
        q_values.append(critic.q_out(hidden))
    return q_values


def compute_cross_entropy(_: sac.VRNN, prediction: Tensor, obs: Tensor) -> Tensor:
    """This error stays high even when every pixel is right."""
    pixel_error = F.binary_cross_entropy(prediction[:, :-1], obs[:, :-1], reduction="none")
    return pixel_error.mean(-1) + 0.02 * (prediction[:, -1] - obs[:, -1]).square()


PATCHES: dict[str, tuple[Any, str, Any]] = {
    "one-sided-prior": (sac, "compute_prior_loss", compute_one_sided_prior_loss),
    "weighted-replay": (sac, "sample_batch", sample_batch_by_length),
    "fresh-history": (sac.Critic, "forward", compute_q_with_fresh_history),
    "cross-entropy": (sac.VRNN, "compute_error", compute_cross_entropy),
}


def label_args(args: Any, name: str) -> Any:
    """Add the ablation to exp_name, which keeps its runs apart in plots."""
    return replace(args, exp_name=args.exp_name.removesuffix(f"-{name}") + f"-{name}")


def train_ablation(name: str, args: sac.Args) -> sac.Agent:
    if not all(env_id.startswith("DuckMaze/") for env_id in args.env_id):
        raise sac.RunError(f"the ablations are for the DuckMaze/ ids, not {' '.join(args.env_id)}")
    with patch.object(*PATCHES[name]):
        return sac.train(label_args(args, name))


def pop_name(names: Any) -> str:
    """Remove the ablation's name from the command line."""
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"error: the first argument must be one of {', '.join(names)}")
    return sys.argv.pop(1)


if __name__ == "__main__":
    ablation = pop_name(PATCHES)
    sac.main(lambda args: train_ablation(ablation, args))
