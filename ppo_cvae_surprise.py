# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=4.7", "gymnasium>=1.4", "imageio[ffmpeg]>=2.39", "numpy>=2.6",
#     "psutil>=7.2.2", "pydantic>=2.14.4", "tensorboard>=2.22", "torch>=2.16", "tyro>=1.0.17",
# ]
# ///
"""PPO with CVAE surprise (Bucher et al., "Perception-Driven Curiosity with Bayesian Surprise").

An encoder maps observations to features φ. A conditional VAE models the next features, given the
current ones and the action. Their surprise, -log p(φ_t+1 | φ_t, a_t), is PPO's intrinsic reward.

    python ppo_cvae_surprise.py --env-id BreakoutNoFrameskip-v4

Contents: Args, train, collection and updates, the bonuses, networks, standard PPO, environments,
speed, run management. The paper's method ends with the bonuses.

Shapes: T steps, E environments, N transitions, O observation size, G action groups of A choices,
D features, Z latent size, K latent samples.
Symbols: s obs, a action, φ phi, z latent, q posterior, p prior.
"""

import io
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime, timedelta
from functools import cached_property
from hashlib import sha256
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import compress, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # 10-17% faster; torch reads it on import

import ale_py
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import psutil
import pydantic
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from gymnasium.spaces import Box, Dict, Tuple
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter

UnitFloat = Annotated[float, Field(ge=0, le=1)]


@dataclass
class CuriosityArgs:
    curiosity: str = "cvae"
    """the bonus, a key of BONUSES: cvae, icm, constant (a control) or none"""
    surprise: Literal["elbo", "importance", "kl", "reconstruction"] = "elbo"
    """the CVAE's metric: Eq. 9, Eq. 7, or one of Eq. 9's two terms"""
    num_samples: PositiveInt = 8
    """K, latent samples for the CVAE's bonus and loss"""
    latent_size: PositiveInt = 64
    """Z, the CVAE's latent size"""
    kl_weight: PositiveFloat = 0.01
    """λ1 of Eq. 4, the weight of the KL; this and the next two are Table 3's"""
    mse_weight: NonNegativeFloat = 0.39
    """λ2, the weight of the squared error"""
    action_weight: NonNegativeFloat = 0.5
    """λ3, the weight of the action predictor's loss"""
    int_coef: NonNegativeFloat = 0.01
    """the weight of the bonus"""
    ext_coef: NonNegativeFloat = 0.99
    """the weight of the environment's reward; 0 is curiosity alone"""
    anneal_bonus: bool = False
    """lower the weight of the bonus linearly to zero over the run"""
    norm_bonus: bool = True
    """standardize a learned bonus over each rollout; the paper does not"""
    perception_lr: NonNegativeFloat = 1e-3
    """the learning rate of the bonus's networks, the paper's perception model"""
    perception_steps: PositiveInt | None = None
    """their updates in each rollout (None: 16 for Atari, otherwise 32)"""


@dataclass
class EnvironmentArgs:
    env_id: str = "BreakoutNoFrameskip-v4"
    """a Gymnasium id, or module:Id-v0"""
    total_timesteps: PositiveInt = 10_000_000
    """steps to train for, rounded down to whole rollouts"""
    env_kwargs: str = "{}"
    """the environment's arguments, as JSON"""
    traps: bool = False
    """the maze's ? blocks change color at every step"""
    mirrored: bool = False
    """swap the maze's left and right"""
    max_episode_steps: Annotated[int, Field(ge=1, le=2**28)] | None = None
    """the step at which an episode is truncated (None: as registered, or else 27,000)"""
    sticky_actions: UnitFloat = 0.0
    """the probability that the last action is held for two more steps (Section 5.2: 0.25)"""
    action_bins: Annotated[int, Field(ge=2, le=4096)] = 5
    """choices in each dimension of a continuous action"""


@dataclass
class AlgorithmArgs:
    preset: Literal["paper"] | None = None
    """paper: the paper's values wherever it states them; other flags override it"""
    learning_rate: NonNegativeFloat = 2.5e-4
    """the policy's learning rate"""
    anneal_lr: bool = True
    """lower both learning rates linearly to zero over the run"""
    num_envs: PositiveInt = 8
    """E, parallel environments"""
    num_steps: Annotated[int, Field(ge=0)] = 0
    """T, steps of each in a rollout (0: 1024 / E, between 16 and 128)"""
    gamma: UnitFloat = 0.99
    """the discount factor"""
    gae_lambda: UnitFloat = 0.95
    """λ of generalized advantage estimation"""
    num_minibatches: PositiveInt = 4
    """minibatches in a rollout"""
    update_epochs: PositiveInt = 4
    """PPO's passes over a rollout"""
    norm_reward: bool = False
    """divide rewards by the largest short-term return so far"""
    norm_adv: bool = True
    """standardize the advantages of each minibatch"""
    clip_coef: NonNegativeFloat = 0.1
    """PPO's clipping range"""
    clip_vloss: bool = True
    """clip the value loss too"""
    ent_coef: NonNegativeFloat = 0.01
    """the weight of the entropy"""
    vf_coef: NonNegativeFloat = 0.5
    """the weight of the value loss"""
    max_grad_norm: NonNegativeFloat = 0.5
    """the policy's gradient is clipped to this norm"""
    target_kl: NonNegativeFloat | None = None
    """end an update early once the approximate KL exceeds this"""


@dataclass
class RunArgs:
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: Annotated[int, Field(ge=0, le=2**32)] = 1
    """the seed of all randomness"""
    run_dir: str | None = None
    """the directory for logs and the checkpoint (None: new, in runs/); repeat it to continue"""
    checkpoint_every: NonNegativeFloat = 60.0
    """seconds between checkpoints"""
    capture_video: bool = False
    """record an episode of the trained agent to video.mp4 in the run directory"""
    cuda: bool = True
    """use the GPU if there is one"""
    torch_deterministic: bool = True
    """restrict cuDNN to deterministic algorithms"""
    num_threads: PositiveInt | None = None
    """CPU threads (None: one for each core on Atari, otherwise 1)"""
    compile: bool = False
    """use torch.compile, and CUDA graphs, which freeze the Python values inside each step"""
    bfloat16: bool = True
    """run Atari's convolutional networks in bfloat16, where the hardware has it"""
    track: bool = False
    """send the logs to Weights & Biases"""
    wandb_project_name: str | None = None
    wandb_entity: str | None = None


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args(RunArgs, AlgorithmArgs, EnvironmentArgs, CuriosityArgs):
    """Train PPO with a curiosity bonus. These defaults are Atari's; start-up prints any others."""

    initial_format: int = 2  # a run that began in format 1 keeps that format's environments
    fill_defaults = pydantic.model_validator(mode="before")(lambda call: apply_defaults(call))

    def __post_init__(self) -> None:
        self.num_steps = self.num_steps or min(max(1024 // self.num_envs, 16), 128)
        check_args(self)


def train(args: Args) -> Agent:
    check_sizes(args)
    configure_process(args)
    envs = TrainingEnvs(args, args.num_envs)
    uses_all_cores = envs.is_atari and envs.device.type == "cpu"
    torch.set_num_threads(args.num_threads or (torch.get_num_threads() if uses_all_cores else 1))
    agent = Agent(envs.env, args)
    run = Run(agent, envs.env)
    batch_size = args.num_envs * args.num_steps
    iteration_count = args.total_timesteps // batch_size

    for iteration in run.iterate(iteration_count):
        if run.step == run.first_step:
            envs.reset(seed=[args.seed, run.step])  # a resumed run starts new episodes
        remaining = 1 - iteration / iteration_count
        lr_fraction = remaining if args.anneal_lr else 1
        agent.scale_learning_rates(lr_fraction)

        rollout = collect_rollout(envs, agent, args.num_steps)
        metrics = update(agent, rollout, bonus_fraction=remaining if args.anneal_bonus else 1)

        for index, result in rollout.results.items():
            run.log_episode(result, step=run.step + index + 1)
        run.step += batch_size
        run.log_metrics(metrics | {"charts/learning_rate": lr_fraction * args.learning_rate})
        if iteration + 1 == iteration_count:
            run.log_route()
    envs.vector_env.close()
    return agent


def get_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that replace those of Args, whose PPO values are CleanRL's for Atari."""
    if flags.get("preset"):
        return {"norm_bonus": False}
    if get_atari_spec(flags.get("env_id", Args.env_id)) or flags.get("initial_format") == 1:
        return {}
    return {
        "learning_rate": 1e-3,
        "anneal_lr": False,
        "update_epochs": 8,
        "target_kl": 0.02,
        "clip_coef": 0.2,
        "clip_vloss": False,
        "norm_reward": True,
        "anneal_bonus": True,
        "num_samples": 2,
    }


# Collection and updates

type Metrics = dict[str, Tensor]


class Rollout(NamedTuple):
    """T steps of E environments. Here one episode ends after two steps, and the next begins.

    obs      s_0  s_1  s_2  s_0  s_1      s_t+1 is always the next row
    action   a_0  a_1  -    a_0
    valid    1    1    0    1             the step that resets is excluded from every loss
    """

    obs: Tensor  # [T + 1, E, O]; Atari's frames are uint8
    value: Tensor  # [T + 1, E]
    action: Tensor  # [T, E, G]
    log_prob: Tensor  # [T, E], like the next three
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    results: dict[int, EpisodeResult]  # keyed by t * E + e of each episode's last step


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # bfloat16 weights stay cached until the outer context exits
def collect_rollout(envs: TrainingEnvs, agent: Agent, step_count: int) -> Rollout:
    agent.eval()
    observations, values, actions, log_probs, step_outcomes = [], [], [], [], []
    results: dict[int, EpisodeResult] = {}
    for t in range(step_count + 1):
        action, log_prob, value = call_graphed(sample_action, agent, envs.obs)
        observations.append(envs.obs)
        values.append(value)
        if t == step_count:  # s_T is needed only for its value
            break
        reward, terminated, valid, finished = envs.step(action.cpu().numpy())
        actions.append(action)
        log_probs.append(log_prob)
        step_outcomes.append((reward, terminated, valid))
        results |= {t * len(action) + e: result for e, result in finished.items()}
    stacked = map(torch.stack, (observations, values, actions, log_probs))
    outcomes = torch.tensor(np.array(step_outcomes, np.float32), device=agent.device)  # [T, 3, E]
    return Rollout(*stacked, *outcomes.unbind(1), results)  # type: ignore[call-arg,arg-type]


def update(agent: Agent, rollout: Rollout, bonus_fraction: float = 1) -> dict[str, float]:
    """Figure 1a: compute the rollout's bonus, add it to the reward, and run PPO."""
    args, valid = agent.args, rollout.valid
    agent.train()
    update_normalizers(agent.bonus, rollout)
    bonus, metrics = update_bonus(agent, rollout)  # [T, E]
    metrics["curiosity/bonus"] = compute_mean(bonus, valid)
    metrics["curiosity/bonus_std"] = compute_std(bonus, valid)
    if args.norm_bonus and "bonus" in agent.optimizers:
        # Deviation: a bonus that is always positive rewards avoiding the goal, so it is centered.
        bonus = standardize(bonus, valid)

    intrinsic_reward = bonus_fraction * args.int_coef * bonus * valid
    extrinsic_reward = args.ext_coef * scale_reward(agent, rollout)
    advantage = compute_gae(rollout, extrinsic_reward + intrinsic_reward, args)
    metrics |= update_policy(agent, rollout, advantage)
    update_normalizers(agent.policy, rollout)  # last, so that PPO sees the inputs that it acted on

    intrinsic_total = intrinsic_reward.abs().sum()
    reward_total = intrinsic_total + extrinsic_reward.abs().sum()
    metrics["curiosity/reward_share"] = intrinsic_total / (reward_total + 1e-8)
    values = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
    check_finite(values)
    return values


def update_bonus(agent: Agent, rollout: Rollout) -> tuple[Tensor, Metrics]:
    """Pass over the rollout once, in time order, scoring each slice before training on it."""
    env_count = rollout.valid.shape[1]
    obs = rollout.obs.flatten(0, 1)  # row i + E holds the next observation of row i
    action = F.one_hot(rollout.action.flatten(0, 1), agent.action_shape[1]).float()
    valid = rollout.valid.flatten()
    slice_count = min(agent.perception_steps, len(valid))
    boundaries = [len(valid) * index // slice_count for index in range(slice_count + 1)]

    is_capturable = vars(type(agent.bonus)).get(
        "capturable", False
    )  # a subclass does not inherit it
    bonuses, history = [], []
    for start, stop in pairwise(boundaries):
        inputs = obs[start : stop + env_count], action[start:stop], valid[start:stop]
        bonus, metrics = call_graphed(step_bonus, agent, *inputs, enabled=is_capturable)
        bonuses.append(bonus)
        history.append(metrics)
    return torch.cat(bonuses).view_as(rollout.valid), average_metrics(history)


def step_bonus(agent: Agent, obs: Tensor, action: Tensor, valid: Tensor) -> tuple[Tensor, Metrics]:
    bonus, loss, metrics = agent.bonus(Transitions(obs, action, valid))
    if "bonus" in agent.optimizers:
        if loss is None or loss.shape != valid.shape:
            raise RunError("a bonus with parameters must return one loss for each transition")
        metrics = metrics | {"losses/perception_loss": loss}
        agent.optimizers["bonus"].zero_grad()
        compute_mean(loss, valid).backward()
        agent.optimizers["bonus"].step()
    means = {tag: compute_mean(x.detach().flatten(), valid) for tag, x in metrics.items()}
    return bonus.detach(), means


# The bonuses. To add one, subclass Bonus and name it in BONUSES.


class Transitions(NamedTuple):
    """N transitions (s_t, a_t, s_t+1), in time order. Observations are not normalized."""

    all_obs: Tensor  # [N + E, O]
    action: Tensor  # [N, G, A], one-hot
    valid: Tensor  # [N]; the caller discards every output where this is 0

    @property
    def obs(self) -> Tensor:
        return self.all_obs[: len(self.valid)]

    @property
    def next_obs(self) -> Tensor:
        return self.all_obs[-len(self.valid) :]

    def encode(self, encoder: nn.Module) -> tuple[Tensor, Tensor]:
        """Return encoder(obs) and encoder(next_obs), encoding each observation only once."""
        encoded = self._replace(all_obs=encoder(self.all_obs))
        return encoded.obs, encoded.next_obs


class BonusOutput(NamedTuple):
    bonus: Tensor  # [N]
    loss: Tensor | None = None  # [N]; trains the bonus's parameters
    metrics: Metrics = {}  # [N] or scalars, by log tag


class Bonus(nn.Module):
    """No bonus. A subclass's parameters are trained, and saved with its buffers."""

    capturable = False  # True allows a CUDA graph, for a forward pass with only tensor operations

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__()
        self.args = args

    def forward(self, batch: Transitions) -> BonusOutput:
        return BonusOutput(torch.zeros_like(batch.valid))


class ConstantBonus(Bonus):
    """A control, which rewards only survival."""

    def forward(self, batch: Transitions) -> BonusOutput:
        return BonusOutput(torch.full_like(batch.valid, 0.1))


class FeatureBonus(Bonus):
    """What the CVAE and ICM share: features that are trained to predict the action (Figure 1b)."""

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__(env, args)
        self.encoder = make_feature_encoder(env, args)
        self.feature_size = self.encoder(torch.zeros(2, env.obs_size)).shape[1]
        self.action_predictor = make_mlp(math.prod(get_action_shape(env)))

    def compute_features(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor, Metrics]:
        """Return the context (φ_t, a_t) [N, D + GA], φ_t+1 [N, D], action loss L_A, and metrics."""
        phi, next_phi = batch.encode(self.encoder)
        logits = self.action_predictor(torch.cat([phi, next_phi], -1)).view_as(batch.action)
        action_loss = -(batch.action * logits.log_softmax(-1)).sum((1, 2))  # cross-entropy
        is_correct = logits.argmax(-1) == batch.action.argmax(-1)
        metrics = {
            "curiosity/action_accuracy": is_correct.float().mean(-1),
            "curiosity/feature_std": next_phi.std(0, correction=0).mean(),
        }
        # Deviation: only L_A trains the encoder. A constant φ would minimize the other terms.
        context = torch.cat([phi.detach(), batch.action.flatten(1)], -1)
        return context, next_phi.detach(), action_loss, metrics


class CVAESurprise(FeatureBonus):
    """The surprise of φ_t+1 under the model z ~ N(0, I), φ_t+1 ~ N(decoder(z, φ_t, a_t), σ²I)."""

    capturable = True

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__(env, args)
        self.posterior = make_mlp(2 * args.latent_size)
        self.decoder = make_mlp(self.feature_size)

    def forward(self, batch: Transitions) -> BonusOutput:
        args = self.args
        context, next_phi, action_loss, metrics = self.compute_features(batch)

        mean, raw_std = self.posterior(torch.cat([context, next_phi], -1)).chunk(2, -1)  # [N, Z]
        posterior = Normal(mean, F.softplus(raw_std) + 1e-6, validate_args=False)
        prior = Normal(torch.zeros_like(mean), torch.ones_like(mean), validate_args=False)
        z = posterior.rsample((args.num_samples,))  # [K, N, Z]
        predicted_phi = self.decoder(torch.cat([z, context.expand(len(z), -1, -1)], -1))

        squared_error = (predicted_phi - next_phi).square().sum(-1)  # Eq. 2, [K, N]
        kl = kl_divergence(posterior, prior).sum(-1)  # Eq. 3, [N]
        loss = args.kl_weight * kl + args.mse_weight * squared_error.mean(0)
        loss = loss + args.action_weight * action_loss  # Eq. 4

        # The paper states no σ². With λ1 / (2 λ2), Eq. 4's first two terms are λ1 times -ELBO.
        nll = args.mse_weight / args.kl_weight * squared_error  # -log p(φ_t+1 | z) + constant
        log_ratio = (posterior.log_prob(z) - prior.log_prob(z)).sum(-1)  # log q(z) / p(z), [K, N]
        surprise = compute_surprise(args.surprise, nll, log_ratio, kl)
        metrics["curiosity/kl"] = kl / self.feature_size
        metrics["curiosity/reconstruction"] = nll.mean(0) / self.feature_size
        # Deviation: the bonus is in nats per feature.
        return BonusOutput(surprise / self.feature_size, loss, metrics)


def compute_surprise(metric: str, nll: Tensor, log_ratio: Tensor, kl: Tensor) -> Tensor:
    """Estimate -log p(φ_t+1 | φ_t, a_t), or one of its terms, from K samples: [K, N] -> [N]."""
    log_weight = -nll - log_ratio  # log p(φ_t+1 | z) p(z) / q(z)
    if metric == "elbo":
        return -log_weight.mean(0)  # Eq. 9, an upper bound
    if metric == "importance":
        return math.log(len(log_weight)) - log_weight.logsumexp(0)  # Eq. 7, exact as K grows
    return {"kl": kl, "reconstruction": nll.mean(0)}[metric]


class ICM(FeatureBonus):
    """The paper's baseline (Pathak et al. 2017): the error of a deterministic forward model."""

    capturable = True

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__(env, args)
        self.forward_model = make_mlp(self.feature_size)

    def forward(self, batch: Transitions) -> BonusOutput:
        context, next_phi, action_loss, metrics = self.compute_features(batch)
        error = 0.5 * (self.forward_model(context) - next_phi).square().mean(-1)
        loss = 0.2 * error + 0.8 * action_loss  # Pathak et al., Eq. 7
        return BonusOutput(error, loss, metrics)


BONUSES = {"cvae": CVAESurprise, "icm": ICM, "constant": ConstantBonus, "none": Bonus}


# Networks. Lazy layers infer their input size from the first call.


def make_mlp(output_size: int) -> nn.Module:
    return nn.Sequential(nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, output_size))


class Encoder(nn.Module):
    """Normalizes observations [N, O], convolves each image, and appends the other values.

    `conv_layers` holds each layer's channels, kernel size and stride. Atari's layers need 36
    pixels a side, so a smaller image gets two 3×3 layers instead.
    """

    def __init__(self, env: Any, conv_layers: list[tuple], activation: type[nn.Module]) -> None:
        super().__init__()
        self.image_shapes = env.image_shapes
        self.part_sizes = env.part_sizes
        self.normalizer: nn.Module = ObsNormalizer(env)
        self.cnns = nn.ModuleList()
        for height, width, _ in env.image_shapes:
            cnn = nn.Sequential()
            for layer in conv_layers if min(height, width) >= 36 else [(16, 3, 1), (32, 3, 2)]:
                cnn.extend([nn.LazyConv2d(*layer), activation(inplace=True)])
            self.cnns.append(cnn)

    def forward(self, obs: Tensor) -> Tensor:
        *images, vector = self.normalizer(obs).split(self.part_sizes, -1)
        features = []
        for cnn, image, shape in zip(self.cnns, images, self.image_shapes, strict=True):
            image = image.unflatten(1, shape).movedim(-1, 1)  # still channels last in memory
            features.append(cnn(image).flatten(1))
        return torch.cat([*features, vector], -1)


def make_feature_encoder(env: FlatEnv | AtariEnvs, args: Args) -> nn.Module:
    """φ = encoder(s), with D = 512 on Atari and 128 elsewhere."""
    is_atari = isinstance(env, AtariEnvs)
    # Deviation: inputs are standardized, or the static background would dominate the features.
    layers = [Encoder(env, [(32, 3, 2)] * 4, nn.ELU), nn.Identity() if is_atari else make_mlp(128)]
    # Deviation: the features are standardized too, which bounds the scale of the bonus.
    return Autocast(*layers, LayerNorm(), enabled=is_atari and args.bfloat16)


class LayerNorm(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, features.shape[1:])


class PixelScaler(nn.Module):
    def forward(self, obs: Tensor) -> Tensor:
        return obs.float().div_(255)


class Policy(nn.Module):
    """The actor and the critic. They share the DQN network on images, and nothing on vectors."""

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__()
        is_atari = isinstance(env, AtariEnvs)
        encoder = Encoder(env, [(32, 8, 4), (64, 4, 2), (64, 3, 1)], nn.ReLU)
        if is_atari:
            encoder.normalizer = PixelScaler()
        self.torso = Autocast(encoder, enabled=is_atari and args.bfloat16)
        self.actor = nn.Sequential()
        self.critic = nn.Sequential()
        if env.image_shapes:
            self.torso.extend([nn.LazyLinear(512), nn.ReLU()])
        else:
            for head in self.actor, self.critic:
                head.extend([nn.LazyLinear(64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()])

        group_count, choice_count = get_action_shape(env)
        self.actor.append(nn.LazyLinear(group_count * choice_count))
        self.critic.append(nn.LazyLinear(1))
        choice_counts = torch.tensor(env.action_space.nvec)[:, None]  # type: ignore[union-attr]
        is_padding = torch.arange(choice_count) >= choice_counts  # [G, A]
        self.logit_mask = nn.Buffer(-1e9 * is_padding, persistent=False)

        self(torch.zeros(2, env.obs_size))
        gains = {self.actor[-1]: 0.01, self.critic[-1]: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, gain=gains.get(layer, math.sqrt(2)))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, G, A] and the values [N]."""
        features = self.torso(obs)
        logits = self.actor(features).unflatten(1, self.logit_mask.shape)
        return logits + self.logit_mask, self.critic(features).squeeze(1)


class Agent(nn.Module):
    """All state that a checkpoint holds: the networks, normalizers and optimizers."""

    def __init__(self, env: FlatEnv | AtariEnvs, args: Args) -> None:
        super().__init__()
        is_atari = isinstance(env, AtariEnvs)
        self.args = args
        self.device = get_device(args)
        self.action_shape = get_action_shape(env)
        self.perception_steps = args.perception_steps or (16 if is_atari else 32)
        if args.initial_format == 1:  # its slices were whole steps of equal length
            slice_length = math.ceil(args.num_steps / self.perception_steps)
            self.perception_steps = math.ceil(args.num_steps / slice_length)
        self.normalization = "pixels / 255" if is_atari else "running statistics"
        self.reward_scale = nn.Buffer(torch.tensor(1e-8))
        self.cuda_graphs: dict = {}

        self.policy = Policy(env, args)
        self.bonus = BONUSES[args.curiosity](env, args)
        if any(map(nn.parameter.is_lazy, self.bonus.parameters())):
            action = torch.zeros(2, *self.action_shape)
            self.bonus.eval()(Transitions(torch.zeros(3, env.obs_size), action, torch.zeros(2)))
        self.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.optimizers = {"policy": self.make_optimizer(self.policy, args.learning_rate)}
        if any(parameter.requires_grad for parameter in self.bonus.parameters()):
            self.optimizers["bonus"] = self.make_optimizer(self.bonus, args.perception_lr)
        if args.compile:
            self.policy.compile(dynamic=False)
            self.bonus.compile(dynamic=False)

    def make_optimizer(self, module: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        lr = torch.tensor(learning_rate, device=self.device)  # a CUDA graph would freeze a float
        groups = [{"params": module.parameters(), "initial_lr": learning_rate}]
        return torch.optim.Adam(groups, lr, eps=1e-5, fused=True, capturable=lr.is_cuda)

    def scale_learning_rates(self, fraction: float) -> None:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"].fill_(fraction * group["initial_lr"])


def update_normalizers(network: nn.Module, rollout: Rollout) -> None:
    stride = min(1 + rollout.obs.numel() // 2**21, len(rollout.obs))  # subsample large images
    for module in network.modules():
        if isinstance(module, ObsNormalizer):
            module.update(rollout.obs[stride // 2 :: stride].flatten(0, 1))


# Standard PPO


def make_distribution(logits: Tensor) -> Independent:
    return Independent(Categorical(logits=logits, validate_args=False), 1, validate_args=False)


def sample_action(agent: Agent, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, value = agent.policy(obs)
    distribution = make_distribution(logits)
    action = distribution.sample()
    return action, distribution.log_prob(action), value


def compute_gae(rollout: Rollout, reward: Tensor, args: Args) -> Tensor:
    """Return the advantages [T, E]. A truncated episode bootstraps from its last observation."""
    discount = args.gamma * (1 - rollout.terminated) * rollout.valid
    advantage = (reward + discount * rollout.value[1:] - rollout.value[:-1]) * rollout.valid
    for t in reversed(range(len(reward) - 1)):
        advantage[t].addcmul_(discount[t], advantage[t + 1], value=args.gae_lambda)
    return advantage


def scale_reward(agent: Agent, rollout: Rollout) -> Tensor:
    """Bound the sums of rewards over GAE's horizon by 1, so that their unit does not matter."""
    if not agent.args.norm_reward:
        return rollout.reward
    without_critic = rollout._replace(value=torch.zeros_like(rollout.value))
    sums = compute_gae(without_critic, rollout.reward, agent.args)
    agent.reward_scale.clamp_(min=sums.abs().max())
    return rollout.reward / agent.reward_scale


class Minibatch(NamedTuple):
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    valid: Tensor


def update_policy(agent: Agent, rollout: Rollout, advantage: Tensor) -> Metrics:
    args, valid = agent.args, rollout.valid
    value = rollout.value[:-1]
    batch = Minibatch(rollout.obs[:-1], rollout.action, rollout.log_prob, value, advantage, valid)
    history = []
    for _ in range(args.update_epochs):
        permutation = torch.randperm(valid.numel(), device=agent.device)
        for indices in permutation.tensor_split(args.num_minibatches):
            minibatch = [tensor.flatten(0, 1).index_select(0, indices) for tensor in batch]
            history.append(call_graphed(step_policy, agent, *minibatch))
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    std_ratio = compute_std(advantage, valid) / (compute_std(value + advantage, valid) + 1e-8)
    return average_metrics(history) | {"losses/explained_variance": 1 - std_ratio.square()}


def step_policy(agent: Agent, *minibatch: Tensor) -> Metrics:
    loss, metrics = compute_ppo_loss(agent.policy, Minibatch(*minibatch), agent.args)
    agent.optimizers["policy"].zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.policy.parameters(), agent.args.max_grad_norm)
    agent.optimizers["policy"].step()
    return metrics


def compute_ppo_loss(policy: Policy, batch: Minibatch, args: Args) -> tuple[Tensor, Metrics]:
    logits, value = policy(batch.obs)
    distribution = make_distribution(logits)
    clip = args.clip_coef

    advantage = standardize(batch.advantage, batch.valid) if args.norm_adv else batch.advantage
    log_ratio = distribution.log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

    value_target = batch.value + batch.advantage
    value_loss = 0.5 * (value - value_target).square()
    if args.clip_vloss:
        clipped_value = value.clamp(batch.value - clip, batch.value + clip)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped_value - value_target).square())

    entropy = distribution.entropy()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    metrics = {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": ratio - 1 - log_ratio,
        "losses/clipfrac": (ratio - 1).abs() > clip,
    }
    means = compute_mean(torch.stack(list(metrics.values())).detach(), batch.valid, dim=1)
    return compute_mean(loss, batch.valid), dict(zip(metrics, means, strict=True))


def compute_mean(values: Tensor, valid: Tensor, dim: int | None = None) -> Tensor:
    return (values * valid).sum(dim) / valid.sum().clamp(min=1)


def compute_std(values: Tensor, valid: Tensor) -> Tensor:
    squared_deviation = (values - compute_mean(values, valid)).square()
    return ((squared_deviation * valid).sum() / (valid.sum() - 1).clamp(min=1)).sqrt()


def standardize(values: Tensor, valid: Tensor) -> Tensor:
    return (values - compute_mean(values, valid)) / (compute_std(values, valid) + 1e-8)


def average_metrics(history: list[Metrics]) -> Metrics:
    return {tag: torch.stack([metrics[tag] for metrics in history]).mean() for tag in history[0]}


# Environments

DEFAULT_STEP_LIMIT = 27_000
SUMMARY_WINDOW = 20  # episodes


class TrainingEnvs:
    """E environments with sticky actions. Each resets on the step after its episode ends."""

    def __init__(self, args: Args, env_count: int, on_frame: Callable | None = None) -> None:
        self.sticky_probability = args.sticky_actions
        self.device = get_device(args)
        self.env = make_env(args, env_count, on_frame)  # describes the spaces
        self.is_atari = isinstance(self.env, AtariEnvs)
        self.vector_env: Any = self.env
        if not self.is_atari:
            factories: list = [lambda: self.env] + [lambda: make_env(args)] * (env_count - 1)
            self.vector_env = gym.vector.SyncVectorEnv(factories)

    def reset(self, seed: list[int]) -> None:
        env_count = self.vector_env.num_envs
        self.rng = np.random.default_rng(seed)
        seeds = self.rng.integers(2**30, size=env_count)  # nearby runs would share seed + i
        set_seed(int(seeds[0]))
        self.store_obs(self.vector_env.reset(seed=seeds.tolist())[0])
        self.executed_action = np.zeros((env_count, 1), int)
        self.is_held = self.can_stick = self.has_ended = np.zeros(env_count, bool)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict]:
        """Advance `obs`. Return reward, terminated and valid [E], and results by environment."""
        # Section 5.2: an action that sticks replaces this one, and is held for the next step too.
        sticks = self.can_stick & (self.rng.random(len(action)) < self.sticky_probability)
        is_repeated = (sticks | self.is_held)[:, None]
        self.executed_action = np.where(is_repeated, self.executed_action, action)
        obs, reward, terminated, _, info = self.vector_env.step(self.executed_action)
        self.store_obs(obs)

        valid = ~self.has_ended
        self.has_ended = info.get("_result", np.zeros_like(valid))
        self.is_held = sticks & valid
        self.can_stick = ~sticks & valid
        results = {e: info["result"][e] for e in np.flatnonzero(self.has_ended).tolist()}
        return reward, terminated, valid, results

    def store_obs(self, obs: np.ndarray) -> None:
        tensor = torch.from_numpy(obs)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory().cuda(non_blocking=True)
        self.obs = tensor.to(self.device).movedim(1, -1).flatten(1)  # Atari's stack moves last


class AtariEnvs:
    """E games in ALE's vector environment, which skips, pools, resizes and stacks frames in C++.

    For learning, rewards are clipped to their sign and a lost life is a termination.
    """

    image_shapes = [(84, 84, 4)]
    obs_size = 84 * 84 * 4
    part_sizes = [obs_size, 0]
    is_pooled = [True]
    dtype = np.uint8
    ignored_keys: list[str] = []

    def __init__(self, spec: Any, args: Args, env_count: int, on_frame: Callable | None) -> None:
        limits = {"full_action_space": True, "repeat_action_probability": 1.0, "noop_max": 1000}
        options = get_env_kwargs(args.env_id, args)
        if args.initial_format > 1:  # format 1 ignored the registration
            inherited = spec.kwargs.keys() & {"mode", "difficulty", *limits}
            options = {key: spec.kwargs[key] for key in inherited} | options
        for key, value in options.items():
            limit = limits.get(key, -1)
            if not (isinstance(value, int | type(limit)) and 0 <= value <= limit):
                raise RunError(f"unsupported {key}={value!r}; Atari's maxima are {limits}")
        options |= {
            "game": spec.kwargs["game"],
            "num_envs": env_count,
            "num_threads": args.num_threads or 0,
            "max_num_frames_per_episode": 4 * (args.max_episode_steps or DEFAULT_STEP_LIMIT),
            "use_fire_reset": args.initial_format == 1,  # precedes the no-ops, so serves never vary
            "reward_clipping": False,
        }
        options["full_action_space"] = bool(options.get("full_action_space"))
        self.games = ale_py.AtariVectorEnv(**options)
        self.num_envs = env_count
        self.close = self.games.close
        action_set = self.games.ale.get_action_set()
        self.action_space = gym.spaces.MultiDiscrete([len(action_set)])
        self.has_fire = action_set[1] == ale_py.Action.FIRE
        self.on_frame = on_frame
        if on_frame:  # the vector environment cannot render, so a copy in color replays the game
            screen: dict = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
            self.color_games = ale_py.AtariVectorEnv(**options | screen)

    def reset(self, seed: list[int]) -> tuple[np.ndarray, dict]:
        obs, info = self.games.reset(seed=np.array(seed))
        if self.on_frame:
            self.color_games.reset(seed=np.array(seed))
        self.lives = info["lives"]
        self.scores = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, int)
        self.needs_serve = np.ones(self.num_envs, bool)
        self.has_ended = ~self.needs_serve
        return obs, {}

    def step(self, action: np.ndarray) -> tuple:
        action = np.where(self.needs_serve & self.has_fire, 1, action[:, 0])  # 1 is FIRE
        obs, reward, terminated, truncated, info = self.games.step(action)
        if self.on_frame:
            self.on_frame(self.color_games.step(action)[0][0, 0])
        is_reset = self.has_ended
        self.has_ended = terminated | truncated
        self.scores = np.where(is_reset, 0, self.scores + reward)
        self.lengths = np.where(is_reset, 0, self.lengths + 1)
        lost_life = info["lives"] < self.lives
        self.lives = info["lives"]
        self.needs_serve = lost_life | is_reset

        results = {}
        for e in np.flatnonzero(self.has_ended):
            results[e] = EpisodeResult(self.scores[e].item(), self.lengths[e].item())
        batched_info = {"result": results, "_result": self.has_ended}  # SyncVectorEnv's format
        return obs, np.sign(reward), terminated | lost_life, truncated, batched_info


def get_atari_spec(env_id: str) -> gym.envs.registration.EnvSpec | None:
    spec = gym.registry.get(str(env_id).rpartition(":")[2])
    return spec if spec and spec.entry_point == "ale_py.env:AtariEnv" else None


def make_env(args: Args, env_count: int = 1, on_frame: Callable | None = None) -> Any:
    """Make `env_count` Atari games, or one FlatEnv."""
    if spec := get_atari_spec(args.env_id):
        return AtariEnvs(spec, args, env_count, on_frame)
    env = make_gym_env(args.env_id, args, render=bool(on_frame))
    if isinstance(env.unwrapped, ale_py.AtariEnv):
        raise RunError(f"name an Atari game in full, as in ALE/Breakout-v5, not {args.env_id}")
    return FlatEnv(discretize_actions(env, args), on_frame, find_images=args.initial_format > 1)


def discretize_actions(env: gym.Env, args: Args) -> gym.Env:
    """Make actions MultiDiscrete: a group for each dimension, or one for all of a small Box."""
    space: Any = env.action_space
    # Batching turns a Discrete into a MultiDiscrete, and that or a MultiBinary into an integer Box.
    box: Any = gym.vector.utils.batch_space(gym.vector.utils.batch_space(space))
    if not is_bounded_box(box, args):
        raise RunError(f"actions must be discrete or a bounded Box, not {space}")
    low, high = np.array([box.low, box.high], float).reshape(2, -1)
    counts = (high - low + 1).astype(int)
    if np.issubdtype(space.dtype, np.floating):
        counts[:] = args.action_bins
    if isinstance(space, Box) and args.initial_format == 1:  # format 1 played the bins' centers
        counts[:] = args.action_bins
        margin = (high - low) / (2 * counts)
        low, high = low + margin, high - margin
    if isinstance(space, Box) and counts.max() > 4096:
        raise RunError(f"an integer Box may have 4096 actions in each dimension, not {space}")
    joint_count = math.prod(counts.tolist())
    is_joint = isinstance(space, Box) and joint_count <= 4096
    spacing = (high - low) / np.maximum(counts - 1, 1)

    def convert_action(indices: Any) -> Any:
        if is_joint:
            indices = np.unravel_index(indices[0], counts)
        return (
            np.minimum(low + spacing * indices, high).astype(space.dtype).reshape(space.shape)[()]
        )

    groups = gym.spaces.MultiDiscrete([joint_count] if is_joint else counts)
    return gym.wrappers.TransformAction(env, convert_action, groups)


def get_action_shape(env: Any) -> tuple[int, int]:  # G, A
    return len(env.action_space.nvec), int(env.action_space.nvec.max())


def check_sizes(args: Args) -> None:
    batch_size = args.num_envs * args.num_steps
    if batch_size < 2 * args.num_minibatches:
        raise RunError(
            "a minibatch needs two samples: raise --num-steps or lower --num-minibatches"
        )
    if args.total_timesteps < batch_size:
        raise RunError(f"--total-timesteps must cover one rollout of {batch_size} steps")
    if (args.perception_steps or 0) > batch_size and args.initial_format > 1:
        raise RunError(f"--perception-steps must not exceed the rollout's {batch_size} steps")
    # Rough lower bounds: copies of the observations, the environments, and the decoder's layers.
    with closing(make_env(args)) as env:
        obs_bytes = env.obs_size * np.dtype(env.dtype).itemsize
    byte_count = batch_size * (3 * obs_bytes + 100) + args.num_envs * 100_000
    check_memory(f"--num-envs {args.num_envs} and --num-steps {args.num_steps}", byte_count)
    sample_count = args.num_samples * (1 + batch_size // (args.perception_steps or 16))
    byte_count = (sample_count + 1000) * (args.latent_size + 500) * 20
    check_memory(f"--num-samples {args.num_samples}, --latent-size {args.latent_size}", byte_count)


def play_episode(agent: Agent, on_frame: Callable | None = None) -> EpisodeResult:
    """Sample one episode without learning. `on_frame` receives each RGB frame."""
    envs = TrainingEnvs(agent.args, 1, on_frame)
    envs.reset(seed=[int(torch.randint(2**31, ()))])
    while not (results := collect_rollout(envs, agent, step_count=1).results):
        pass
    envs.vector_env.close()
    return results[0]


# Speed


class Autocast(nn.Sequential):
    """Layers that compute in bfloat16 if enabled. Their weights and output stay float32."""

    def __init__(self, *layers: nn.Module, enabled: bool = False) -> None:
        super().__init__(*layers)
        self.on_cuda = enabled and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
        self.on_cpu = enabled and torch.cpu.get_capabilities().get("avx512_bf16", False)

    def forward(self, obs: Tensor) -> Tensor:
        device_type, enabled = ("cpu", self.on_cpu) if obs.is_cpu else ("cuda", self.on_cuda)
        # A CUDA graph would keep using cached copies of the weights.
        with torch.autocast(device_type, torch.bfloat16, enabled, cache_enabled=obs.is_cpu):
            return super().forward(obs).float()


def call_graphed(function: Callable, agent: Agent, *inputs: Tensor, enabled: bool = True) -> Any:
    """Return function(agent, *inputs). On CUDA, record its kernels once and then replay them.

    A replay runs no Python, so whatever changes between calls must be in a tensor.
    """
    if not (enabled and agent.args.compile and inputs[0].is_cuda):
        return function(agent, *inputs)
    key = function, inputs[0].shape
    if key not in agent.cuda_graphs:
        static_inputs = tree_map(torch.clone, inputs)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # a real step, which also warms up
            outputs = function(agent, *static_inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # synchronizes, and records without executing
            agent.cuda_graphs[key] = graph, static_inputs, function(agent, *static_inputs)
        return outputs
    graph, static_inputs, static_outputs = agent.cuda_graphs[key]
    tree_map(Tensor.copy_, static_inputs, inputs)
    graph.replay()
    return tree_map(torch.clone, static_outputs)


# Checkpoint compatibility


def get_fixed_args(args: Args) -> dict[str, Any]:
    """Return the settings that a resumed run must match."""
    fixed = asdict(args) | {"total_timesteps": "any"}
    return {name: fixed[name] for name in fixed if name not in MUTABLE_ARGS}


def migrate_checkpoint(checkpoint: dict[str, Any], agent: Agent) -> None:
    """Convert format 1, whose parameters are in the same order under other names."""
    weights = checkpoint["agent"]
    for name, module in agent.named_modules():
        if isinstance(module, ObsNormalizer):
            module.freeze()
            if name.startswith("bonus"):  # it was fitted to the first rollout
                module.mean.copy_(weights["perception.standardise.mean"].flatten())
                module.variance.fill_(weights["perception.standardise.std"].square())
    parameters = [weights[key] for key in weights if key.endswith(("weight", "bias"))]
    renamed = dict(zip(dict(agent.named_parameters()), parameters, strict=False))
    checkpoint["agent"] = dict(agent.named_buffers()) | renamed
    del checkpoint["agent"]["policy.logit_mask"]
    checkpoint["optimizers"]["bonus"] = checkpoint["optimizers"].get("perception")


# Environment adapter and run management. From here on, both scripts are identical.

FORMAT = 2  # of checkpoints
MUTABLE_ARGS = {field.name for field in fields(RunArgs)} - {"exp_name", "seed"}
ENV_MODULES = {
    "DuckMaze": "duck_maze_env",
    "MiniGrid": "minigrid",
    "PointMaze": "gymnasium_robotics",
}


class RunError(Exception):
    """Invalid input or a failed run. The command line prints it without a traceback."""


def check_finite(values: dict[str, Any]) -> None:
    if names := [name for name, value in values.items() if not np.isfinite(value).all()]:
        raise RunError(f"non-finite {', '.join(names)}. The last checkpoint is intact.")


def check_memory(description: str, byte_count: int) -> None:
    if byte_count > psutil.virtual_memory().total:
        raise RunError(f"not enough memory for {description}: {byte_count / 1e9:.0f} GB")


class EpisodeResult(NamedTuple):
    episodic_return: float
    length: int
    success: float | None = None
    exit: int | None = None  # of a maze, like route
    route: str | None = None


def get_flat_size(space: gym.Space) -> int:
    """Return the size of a flattened element, or 0 if `space` cannot be flattened."""
    with suppress(ValueError, NotImplementedError):
        return gym.spaces.flatdim(space)
    return 0


def is_bounded_box(space: gym.Space, args: Args) -> bool:
    limit = 1e18 if args.initial_format > 1 else math.inf  # the largest float also means no bound
    return isinstance(space, Box) and np.abs([space.low, space.high], dtype=float).max() < limit


def list_leaves(space: Any) -> list[gym.Space]:
    if not isinstance(space, Dict | Tuple):
        return [space]
    children = space.values() if isinstance(space, Dict) else space
    return [leaf for child in children for leaf in list_leaves(child)]


class FlatEnv(gym.Wrapper):
    """Flattens each observation to [O]: its images, channels last, and then all other values.

    The last step's info holds an EpisodeResult. `on_frame` receives a rendering of each step.
    """

    def __init__(self, env: gym.Env, on_frame: Callable | None, find_images: bool) -> None:
        super().__init__(env)
        self.on_frame = on_frame
        self.space = env.observation_space
        self.ignored_keys = []
        if isinstance(self.space, Dict):
            self.ignored_keys = [key for key in self.space if not get_flat_size(self.space[key])]
            self.space = Dict([item for item in self.space.items() if get_flat_size(item[1])])
        self.obs_size = get_flat_size(self.space)
        self.action_size = math.prod(env.action_space.shape or ())
        if not self.obs_size:
            raise RunError(f"observations must flatten to a vector: {env.observation_space}")

        images, vectors = [], []
        self.is_pooled = []  # whether each image's values share their bounds, and so a variance
        remaining = np.arange(self.obs_size)
        for leaf in list_leaves(self.space):
            indices, remaining = np.split(remaining, [get_flat_size(leaf)])
            # Height and width are the adjacent axes with the longest short side, ideally equal.
            sides = [(min(pair), -max(pair)) for pair in pairwise(leaf.shape or ())]
            if find_images and isinstance(leaf, Box) and sides and max(sides)[0] >= 7:
                axis = sides.index(max(sides))
                self.is_pooled.append(leaf.is_bounded() and not np.ptp(leaf.high))
                image = np.moveaxis(indices.reshape(leaf.shape), (axis, axis + 1), (0, 1))
                images.append(image.reshape(*image.shape[:2], -1))
            else:
                vectors.append(indices)
        self.order = np.concatenate(images + vectors, axis=None)
        self.image_shapes = [image.shape for image in images]
        self.part_sizes = [image.size for image in images] + [sum(map(len, vectors))]

        box: Any = gym.spaces.flatten_space(self.space)
        self.dtype: Any = np.uint8 if box.dtype == np.uint8 else np.float32
        low, high = np.array([box.low, box.high])[:, self.order].clip(-3e38, 3e38)
        self.observation_space: Any = Box(self.dtype(low), self.dtype(high), dtype=self.dtype)

    def flatten_obs(self, obs: Any) -> np.ndarray:
        if self.on_frame:
            self.on_frame(self.render())
        flat_obs = np.asarray(gym.spaces.flatten(self.space, obs), self.dtype)[self.order]
        check_finite({"observation": flat_obs})
        return flat_obs

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict]:
        self.episodic_return = 0.0
        self.length = 0
        return self.flatten_obs(self.env.reset(**kwargs)[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = self.flatten_obs(obs)
        reward = np.asarray(reward, float).item()
        check_finite({"reward": reward})
        self.episodic_return += reward
        self.length += 1
        if not (terminated or truncated):
            return obs, reward, False, False, {}

        result = EpisodeResult(self.episodic_return, self.length)
        success = info.get("is_success", info.get("success"))
        with suppress(TypeError, ValueError):
            result = result._replace(success=float(np.asarray(success).item()))
        if isinstance(info.get("exit"), int) and isinstance(info.get("route", ""), str):
            result = result._replace(exit=info["exit"], route=info.get("route"))
        return obs, reward, terminated, truncated, {"result": result}


def get_env_kwargs(env_id: str, args: Args) -> dict[str, Any]:
    maze_flags = {name: True for name in ("traps", "mirrored") if getattr(args, name)}
    if maze_flags and "DuckMaze/" not in env_id:
        raise RunError(f"--traps and --mirrored are for the DuckMaze/ ids, not {env_id}")
    return json.loads(args.env_kwargs) | maze_flags


def make_gym_env(env_id: str, args: Args, render: bool) -> gym.Env:
    """Make the registered environment, with a step limit."""
    kwargs = get_env_kwargs(env_id, args)
    if render:
        kwargs["render_mode"] = "rgb_array"
    if args.max_episode_steps and args.initial_format > 1:  # format 1 could only lower the limit
        kwargs["max_episode_steps"] = args.max_episode_steps
    if "DuckMaze/" in env_id and args.initial_format == 1:
        kwargs["strict"] = False
    if "" not in sys.path:
        sys.path.append("")  # for a module:Id-v0 in the current directory
    module = ENV_MODULES.get(re.split("[-_/]", env_id)[0])
    try:
        env: Any = gym.make(f"{module}:{env_id}" if module else env_id, **kwargs)
    except Exception as error:
        cause = str(error).partition(" was raised from")[0]
        if module or isinstance(error, gym.error.Error | ImportError) or "keyword arg" in cause:
            raise RunError(f"cannot make {env_id}: {cause or repr(error)}") from error
        raise
    if args.capture_video and "rgb_array" not in env.metadata.get("render_modes", ()):
        raise RunError(f"--capture-video needs an rgb_array render mode, which {env_id} lacks")
    step_limit = args.max_episode_steps or env.spec.max_episode_steps or DEFAULT_STEP_LIMIT
    return gym.wrappers.TimeLimit(env, step_limit)


class ObsNormalizer(nn.Module):
    """Standardizes observations [N, O] by their running mean and variance."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.part_sizes = env.part_sizes
        self.is_pooled = env.is_pooled
        self.mean = nn.Buffer(torch.zeros(env.obs_size))
        self.variance = nn.Buffer(self.mean + 1e30)  # outputs are 0 until the first update
        self.count = nn.Buffer(self.mean.clone())  # infinity freezes a dimension
        self.limit = nn.Buffer(self.mean + 10)

    def update(self, obs: Tensor) -> None:
        variance, mean = torch.var_mean(obs.float(), 0, correction=0)
        self.count.add_(len(obs))
        weight = len(obs) / self.count
        shift = mean - self.mean
        self.mean.add_(weight * shift)
        self.variance.lerp_(variance + (1 - weight) * shift.square(), weight)
        for image_variance in compress(self.variance.split(self.part_sizes), self.is_pooled):
            image_variance.fill_(image_variance.mean())

    def freeze(self, dimensions: Any = ...) -> None:
        """Make `dimensions` pass through unchanged."""
        self.variance[dimensions] = 1
        self.count[dimensions] = self.limit[dimensions] = math.inf

    def forward(self, obs: Tensor) -> Tensor:
        scale = (self.variance + 1e-12).rsqrt()
        return (obs - self.mean).mul_(scale).clamp_(-self.limit, self.limit)


def set_seed(seed: int) -> None:
    """Seed the global generators, from which some environments draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def configure_process(args: Args) -> None:
    set_seed(args.seed)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic


def get_device(args: Args) -> torch.device:
    accelerator = args.cuda and torch.accelerator.current_accelerator(check_available=True)
    return accelerator or torch.device("cpu")


def check_optimizers(agent: Agent) -> None:
    counts: Counter = Counter()
    for optimizer in agent.optimizers.values():
        for group in optimizer.param_groups:
            counts.update(group["params"])
    for name, parameter in agent.named_parameters():
        if parameter.requires_grad and counts[parameter] != 1:
            raise RunError(f"{name} is in {counts[parameter]} of Agent.optimizers, expected 1")


def load_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    """Read a run's checkpoint, with "args" as an Args."""
    path = Path(run_dir, "checkpoint.pt").expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise ValueError("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format"] > FORMAT:
            raise ValueError(f"it has format {checkpoint['format']}, expected {FORMAT} or less")
        stored = {"initial_format": 1} | checkpoint["args"]
        args = Args(**{name: stored[name] for name in stored.keys() & get_type_hints(Args)})
    except Exception as error:
        raise RunError(f"cannot load {path}: {error}") from error
    return {"source_hashes": ["0.1.0"]} | checkpoint | {"args": args}  # format 1 has no hash


def restore_agent(agent: Agent, checkpoint: dict[str, Any]) -> None:
    if checkpoint["format"] == 1:
        migrate_checkpoint(checkpoint, agent)
    try:
        agent.load_state_dict(checkpoint["agent"])
    except RuntimeError as error:
        mismatch = str(error).splitlines()[1].strip()
        raise RunError(f"the checkpoint does not fit the networks: {mismatch}") from error
    for name, optimizer in agent.optimizers.items():
        state = {"state": checkpoint["optimizers"][name]}
        optimizer.load_state_dict(optimizer.state_dict() | state)


def load_agent(run_dir: str | Path) -> Agent:
    """Load a trained agent onto the CPU, for `play_episode`."""
    checkpoint = load_checkpoint(run_dir)
    args = replace(checkpoint["args"], cuda=False, compile=False)
    agent = Agent(make_env(args), args)
    restore_agent(agent, checkpoint)
    return agent.eval()


def print_message(message: str) -> None:
    try:
        print(message, flush=True)
    except OSError:  # a closed pipe or terminal must not end the run
        sys.stdout = None


def get_frame_rate(args: Args) -> int:
    return 4 if "DuckMaze/" in str(args.env_id) else 15


def record_video(agent: Agent, path: Path) -> None:
    with imageio.get_writer(path, fps=get_frame_rate(agent.args), macro_block_size=2) as writer:
        result = play_episode(agent, on_frame=writer.append_data)  # type: ignore[attr-defined]
    print_message(f"Recorded {path}: return {result.episodic_return:.2f}")


class Run:
    """A run directory, with its lock, checkpoint and logs."""

    def __init__(self, agent: Agent, env: Any) -> None:
        check_optimizers(agent)
        self.agent = agent
        self.args = args = agent.args
        if args.track and not find_spec("wandb"):
            raise RunError("--track needs Weights & Biases: pip install wandb")
        if args.capture_video and isinstance(env, FlatEnv):
            try:  # render one frame now, to fail before training
                make_env(args, on_frame=np.asarray).reset()
            except gym.error.DependencyNotInstalled as error:
                raise RunError(f"--capture-video cannot render: {error}") from error
        name = f"{np.ravel(args.env_id)[0]}__{args.exp_name}__{args.seed}__"
        name = re.sub(r"[^\w.-]", "-", name) + datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        self.directory = Path(args.run_dir or f"runs/{name}").expanduser()
        self.iteration = self.step = self.signal_number = 0
        self.recent_scores: list[
            tuple[float, float | None]
        ] = []  # each episode's return and success
        self.unlabeled_steps: list[int] = []  # of episodes that await a charts/success value
        self.route: str | None = None

        paths = __file__, getattr(sys.modules["__main__"], "__file__", "")
        self.sources = {
            Path(x).name: Path(x).read_text("utf-8") for x in paths if os.path.isfile(x)
        }
        self.source_hash = sha256("".join(self.sources.values()).encode()).hexdigest()[:8]
        self.source_hashes: list[str] = []  # of all code that has trained this run

        normalization = agent.normalization if args.initial_format > 1 else "as in format 1"
        parameter_count = sum(parameter.numel() for parameter in agent.parameters())
        settings = asdict(args)
        recipe = {name: settings[name] for name in get_defaults(settings)}
        self.description = (
            f"Observations: images {env.image_shapes} (convolutions), {env.part_sizes[-1]} other "
            f"values, ignored {env.ignored_keys}; normalization: {normalization}; "
            f"actions: {env.action_space}; device: {agent.device}; parameters: {parameter_count:,}"
        ) + (f"\nSettings whose defaults differ from --help: {recipe}" if recipe else "")

    def iterate(self, total: int) -> Iterator[int]:
        """Like range(total), but resumes from the checkpoint, saves it and reports progress."""
        with ExitStack() as self.exit_stack:
            try:
                self.open()
            except OSError as error:
                raise RunError(f"cannot open {self.directory}: {error}") from error
            print_message(self.description)
            if self.source_hashes[-1:] not in ([], [self.source_hash]):
                print_message(
                    f"Other source code ({self.source_hashes[-1]}) trained this run so far."
                )
                self.recent_scores = []
            self.catch_signals()
            self.first_step, first_iteration = self.step, self.iteration
            self.start_time = save_time = report_time = time.monotonic()
            while self.iteration < total and not self.signal_number:
                yield self.iteration
                self.iteration += 1
                now = time.monotonic()
                is_last = self.iteration == total or self.signal_number
                if is_last or now > save_time + self.args.checkpoint_every:
                    self.writer.flush()  # first, so that the logs never lag the checkpoint
                    self.save()
                    save_time = now
                elapsed = now - self.start_time
                if now > report_time + 5 + elapsed / 50:
                    seconds = (
                        elapsed * (total - self.iteration) // (self.iteration - first_iteration)
                    )
                    print_message(f"{self.summarize()}, {timedelta(seconds=seconds)} left")
                    report_time = now
        print_message(f"{self.summarize()}. Logs: {self.directory}")
        if self.iteration < total:
            join = subprocess.list2cmdline if os.name == "nt" else shlex.join
            flags = [] if self.args.run_dir else ["--run-dir", str(self.directory)]
            print_message(f"Stopped early. To continue: {join(sys.orig_argv + flags)}")
            raise KeyboardInterrupt(self.signal_number)
        if self.args.capture_video:
            record_video(self.agent, self.directory / "video.mp4")

    def open(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            self.exit_stack.enter_context(FileLock(self.directory / "lock", timeout=0))
        except Timeout:
            raise RunError(f"another process is using {self.directory}") from None
        if not (self.directory / "checkpoint.pt").exists():
            if any(self.directory.glob("*tfevents*")):
                raise RunError(f"{self.directory} holds logs but no checkpoint.pt")
            return self.save()
        checkpoint = load_checkpoint(self.directory)
        if not checkpoint["done"]:  # nothing was learned, so any settings may replace it
            return self.save()
        stored, current = get_fixed_args(checkpoint["args"]), get_fixed_args(self.args)
        if conflicts := [
            f"{key} is {stored[key]}" for key in stored if stored[key] != current[key]
        ]:
            raise RunError(f"{self.directory} holds a run in which {', '.join(conflicts)}")
        restore_agent(self.agent, checkpoint)
        self.iteration = checkpoint["done"]
        self.step = checkpoint["step"]
        self.recent_scores = checkpoint["recent"]
        self.source_hashes = checkpoint["source_hashes"]
        torch.manual_seed(self.args.seed + 2**33 * self.iteration)  # new noise for a GPU
        torch.set_rng_state(checkpoint["rng"])

    def save(self) -> None:
        check_finite({name: x.detach().sum().item() for name, x in self.agent.named_parameters()})
        optimizers = self.agent.optimizers
        checkpoint = {
            "format": FORMAT,
            "args": asdict(self.args),
            "fixed": get_fixed_args(self.args),
            "agent": self.agent.state_dict(),
            "optimizers": {name: optimizers[name].state_dict()["state"] for name in optimizers},
            "done": self.iteration,
            "step": self.step,
            "recent": self.recent_scores,
            "rng": torch.get_rng_state(),
            "source_hashes": self.source_hashes,
        }
        buffer = io.BytesIO()  # torch.save would hide the cause of a failed write
        torch.save(checkpoint, buffer)
        temporary_path = self.directory / "checkpoint.tmp"
        try:
            with temporary_path.open("wb") as file:
                file.write(buffer.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.directory / "checkpoint.pt")
        except OSError as error:
            temporary_path.unlink(missing_ok=True)
            raise RunError(f"cannot save in {self.directory}: {error}") from error

    def catch_signals(self) -> None:
        def request_stop(number: int, _: Any) -> None:
            self.signal_number = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # the next Ctrl-C ends the process

        numbers = [signal.SIGINT, signal.SIGTERM]
        if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self.exit_stack.callback(signal.signal, number, signal.signal(number, request_stop))

    @cached_property
    def writer(self) -> SummaryWriter:
        """Opens at the first result, so that an attempt without progress writes no file."""
        args = self.args
        if self.source_hashes[-1:] != [self.source_hash]:
            self.source_hashes.append(self.source_hash)
        for name, text in self.sources.items():
            (self.directory / f"source-{self.source_hash}-{name}").write_text(text, "utf-8")
        settings = asdict(args) | {"source_hash": "+".join(self.source_hashes)}
        if args.track:
            import wandb

            options: Any = {
                "name": self.directory.name,
                "config": settings,
                "sync_tensorboard": True,
            }
            session = wandb.init(args.wandb_entity, args.wandb_project_name, **options)
            self.exit_stack.enter_context(session)
        writer = SummaryWriter(self.directory, purge_step=self.first_step + 1)  # drop unsaved steps
        versions = {"python": sys.version.split()[0]} | {x.name: x.version for x in distributions()}
        for tag, table in ("hyperparameters", settings), ("versions", versions):
            text = "|param|value|\n|-|-|"
            for key, value in table.items():
                cell = " ".join(map(str, np.ravel(value))).replace("|", r"\|")
                text += f"\n|{key}|{cell}|"
            writer.add_text(tag, text, self.first_step)
        return self.exit_stack.enter_context(writer)

    def log_metrics(self, metrics: dict[str, float]) -> None:
        speed = (self.step - self.first_step) / (time.monotonic() - self.start_time)
        for tag, value in (metrics | {"charts/SPS": speed}).items():
            self.writer.add_scalar(tag, value, self.step)

    def log_episode(self, result: EpisodeResult, step: int) -> None:
        self.writer.add_scalar("charts/episodic_return", result.episodic_return, step)
        self.writer.add_scalar("charts/episodic_length", result.length, step)
        if result.exit is not None:
            self.writer.add_scalar("charts/exit", result.exit, step)
        self.route = result.route
        # Once an environment has reported success, every episode without a report is a failure.
        success = result.success
        if success is None and self.recent_scores and self.recent_scores[-1][1] is not None:
            success = 0.0
        if success is None:
            self.unlabeled_steps.append(step)
        else:
            while self.unlabeled_steps:
                self.writer.add_scalar("charts/success", 0, self.unlabeled_steps.pop(0))
            self.writer.add_scalar("charts/success", success, step)
        self.recent_scores = [*self.recent_scores, (result.episodic_return, success)][
            -SUMMARY_WINDOW:
        ]

    def log_route(self) -> None:
        if self.route:
            self.writer.add_text("route", self.route, self.step)

    def summarize(self) -> str:
        text = f"Step {self.step}"
        if self.recent_scores:
            returns, successes = np.array(self.recent_scores, float).T  # None becomes NaN
            text += f", last {len(returns)} episodes: return {returns.mean():.2f}"
            if np.isfinite(successes).any():
                text += f", success {np.nansum(successes) / len(returns):.0%}"
        return text


def apply_defaults(call: Any) -> Any:
    """Add `get_defaults` to the keyword arguments of a call of Args."""
    if call.kwargs:
        call.kwargs.update(get_defaults(call.kwargs) | call.kwargs)
    return call


def check_args(args: Args) -> None:
    if args.curiosity not in BONUSES:
        raise RunError(f"--curiosity must be one of {', '.join(BONUSES)}, not {args.curiosity}")
    try:  # equal arguments get equal text
        env_kwargs = {**json.loads(args.env_kwargs, strict=False)}
        args.env_kwargs = json.dumps(env_kwargs, sort_keys=True, ensure_ascii=False)
    except (ValueError, TypeError) as error:
        raise RunError(f"--env-kwargs is not a JSON object: {error}") from error


def parse_flags(argv: list[str] | None, defaults: dict[str, Any]) -> dict[str, Any]:
    """Parse `argv`, with one section of --help for each base class of Args."""
    groups = {}
    for group in reversed(Args.__bases__):
        values = {field.name: defaults.get(field.name, field.default) for field in fields(group)}
        groups[group.__name__.removesuffix("Args").lower()] = group(**values)
    registry = tyro.constructors.ConstructorRegistry()
    integer = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: int(str(float(words[0])).removesuffix(".0")),  # takes 1e6
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry.primitive_rule(lambda info: integer if info.type is int else None)
    options: Any = {"description": Args.__doc__, "config": [tyro.conf.OmitArgPrefixes]}
    groups = tyro.cli(dict, default=groups, args=argv, registry=registry, **options)
    flags = dict(defaults)
    for values in groups.values():
        flags |= vars(values)
    return flags


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse the command line. The settings stored in --run-dir replace the defaults."""
    flags = parse_flags(argv, defaults={})
    defaults = get_defaults(flags)
    if flags["run_dir"] and Path(flags["run_dir"], "checkpoint.pt").expanduser().exists():
        checkpoint = load_checkpoint(flags["run_dir"])
        changed = {name for name in flags if flags[name] != getattr(Args, name)}
        if checkpoint["done"] or changed <= MUTABLE_ARGS:  # other flags replace a failed start
            defaults = asdict(checkpoint["args"])
    try:
        return Args(**parse_flags(argv, defaults))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise RunError(f"--{flag} {first['input']}: {first['msg']}") from error


def main(train: Callable = train) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # --help has Greek letters
    try:
        train(parse_args())
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + max(interrupt.args, default=signal.SIGINT))


if __name__ == "__main__":
    main()
