"""A worked example of a new bonus: random network distillation (Burda et al. 2018).

python experiments/rnd_bonus.py --curiosity rnd --env-id MiniGrid-DoorKey-8x8-v0
"""

import torch

import ppo_cvae_surprise as ppo


class RND(ppo.Bonus):
    """The error of a network that learns to imitate a fixed random one, high on rare inputs."""

    def __init__(self, env: ppo.FlatEnv | ppo.AtariEnvs, args: ppo.Args) -> None:
        super().__init__(env, args)
        self.target = ppo.make_feature_encoder(env, args)
        self.predictor = ppo.make_feature_encoder(env, args)

    def forward(self, batch: ppo.Transitions) -> ppo.BonusOutput:
        with torch.no_grad():
            target = self.target(batch.next_obs)
        error = (self.predictor(batch.next_obs) - target).square().mean(-1)  # [N]
        return ppo.BonusOutput(bonus=error, loss=error)


if __name__ == "__main__":
    ppo.BONUSES["rnd"] = RND
    ppo.main()
