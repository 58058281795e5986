"""Train the CVAE agent with one part replaced. The flags after its name are the script's own.

python experiments/cvae_ablations.py raw-inputs --env-id CartPole-v1
"""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from ablations import label_args, pop_name
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

import ppo_cvae_surprise as ppo

NAMES = "unit-variance", "return-scaling", "every-loss", "raw-inputs"
compute_surprise, update_bonus = ppo.compute_surprise, ppo.update_bonus


class EveryLossCVAE(ppo.CVAESurprise):
    """As in the authors' code, the CVAE's terms, as means over dimensions, train the encoder."""

    def forward(self, batch: ppo.Transitions) -> ppo.BonusOutput:
        output: Any = super().forward(batch)
        phi, next_phi = batch.encode(self.encoder)
        context = torch.cat([phi, batch.action.flatten(1)], -1)
        mean, raw_std = self.posterior(torch.cat([context, next_phi], -1)).chunk(2, -1)
        std = torch.nn.functional.softplus(raw_std) + 1e-6
        z = mean + std * torch.randn_like(std)
        error = 0.5 * (self.decoder(torch.cat([z, context], -1)) - next_phi).square().mean(-1)
        kl = (0.5 * (mean.square() + std.square() - 1) - std.log()).mean(-1)
        encoder_loss = self.args.kl_weight * kl + self.args.mse_weight * error
        return output._replace(loss=output.loss + encoder_loss)


class RawInputCVAE(ppo.CVAESurprise):
    def __init__(self, env: Any, args: ppo.Args) -> None:
        super().__init__(env, args)
        for module in self.modules():
            if isinstance(module, ppo.ObsNormalizer):
                module.freeze()


class ReturnScaler:
    """Burda et al. (2018): divides bonuses [T, E] by the deviation of their discounted sums."""

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.sums = torch.zeros(())
        self.moments = RunningMeanStd(1e-12)

    def scale_bonus(self, bonus: Tensor) -> Tensor:
        for row in bonus.cpu():
            self.sums = self.gamma * self.sums + row
            self.moments.update(self.sums.numpy())
        return bonus / float(self.moments.var + 1e-8) ** 0.5

    def update_bonus(self, agent: ppo.Agent, rollout: ppo.Rollout) -> tuple[Tensor, ppo.Metrics]:
        bonus, metrics = update_bonus(agent, rollout)
        return self.scale_bonus(bonus * rollout.valid), metrics


def train_ablation(name: str, args: ppo.Args) -> ppo.Agent:
    """A resumed run of return-scaling restarts its running deviation."""
    if args.curiosity != "cvae":
        raise ppo.RunError(f"the ablations are for --curiosity cvae, not {args.curiosity}")

    def compute_unit_variance_surprise(metric: str, nll: Tensor, *terms: Tensor) -> Tensor:
        """As in the authors' code, the bonus takes σ² to be 1, whatever the loss implies."""
        return compute_surprise(metric, args.kl_weight / (2 * args.mse_weight) * nll, *terms)

    patches: dict[str, Any] = {
        "unit-variance": patch.object(ppo, "compute_surprise", compute_unit_variance_surprise),
        "return-scaling": patch.object(ppo, "update_bonus", ReturnScaler(args.gamma).update_bonus),
        "every-loss": patch.dict(ppo.BONUSES, cvae=EveryLossCVAE),
        "raw-inputs": patch.dict(ppo.BONUSES, cvae=RawInputCVAE),
    }
    norm_bonus = args.norm_bonus and name != "return-scaling"
    with patches[name]:
        return ppo.train(replace(label_args(args, name), norm_bonus=norm_bonus))


if __name__ == "__main__":
    ablation = pop_name(NAMES)
    ppo.main(lambda args: train_ablation(ablation, args))
