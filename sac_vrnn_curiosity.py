# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "filelock>=4.7", "gymnasium>=1.4", "imageio[ffmpeg]>=2.39", "numpy>=2.6", "psutil>=7.2.2",
#     "pydantic>=2.14.4", "tensorboard>=2.22", "torch>=2.16", "tyro>=1.0.17",
# ]
# ///
"""Recurrent SAC with hidden-state curiosity (Tinker, Doya and Tani 2024, arXiv 2405.07473).

A variational RNN learns to predict the next observation. At each step it has two distributions
over its latent state: a prior, without the observation, and a posterior, with it. Their KL
divergence is SAC's intrinsic reward. Noise does not help to predict anything, so the posterior
learns to ignore it, whereas a bonus for prediction error rewards noise indefinitely.

    python sac_vrnn_curiosity.py --env-id DuckMaze/BiasedT-v0 --traps

Contents: Args, train, collection, the bonuses, losses, networks, replay, environments, run
management. The paper's method ends with the networks.

Shapes: B episodes, T steps in the longest, N observations in a batch, M = N - B transitions,
O observation size, A action size, H hidden size, Z latent size.
Symbols: o obs, a action, h hidden, z latent, p prior, q posterior, P bonus.
"""

import copy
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
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from hashlib import sha256
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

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
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.utils.tensorboard import SummaryWriter

UnitFloat = Annotated[float, Field(ge=0, le=1)]


@dataclass
class CuriosityArgs:
    curiosity: str = "hidden_state"
    """the bonus, a key of BONUSES: hidden_state, prediction_error, constant (a control) or none"""
    eta: NonNegativeFloat | None = None
    """η, the weight of the bonus (None: tuned; the paper uses 1)"""
    target_curiosity: NonNegativeFloat = 0.8
    """the mean of the weighted bonus that a tuned η gives, before annealing"""
    anneal_bonus: bool = True
    """lower η linearly to a quarter over each stage, so that the agent ends on the task"""
    beta: NonNegativeFloat = 0.03
    """β, the weight of the KL in the free energy"""
    latent_size: Annotated[int, Field(ge=1, le=4096)] = 32
    """Z, the size of the forward model's latent state"""
    max_grad_norm: NonNegativeFloat = 5.0
    """the forward model's gradient is clipped to this norm; the paper does not clip"""


@dataclass
class EnvironmentArgs:
    env_id: tuple[str, ...] = ("DuckMaze/BiasedT-v0",)
    """a Gymnasium id or module:Id-v0, or several to train on in stages"""
    total_episodes: tuple[PositiveInt, ...] = (500,)
    """episodes in each stage"""
    env_kwargs: str = "{}"
    """the environment's arguments, as JSON"""
    traps: bool = False
    """the maze's ? blocks change color at every step"""
    mirrored: bool = False
    """swap the maze's left and right"""
    max_episode_steps: PositiveInt | None = None
    """the step at which an episode is truncated (None: as registered, or else 2,000)"""


@dataclass
class AlgorithmArgs:
    preset: Literal["paper"] | None = None
    """paper: the paper's values wherever it states them; other flags override it"""
    alpha: NonNegativeFloat | None = None
    """α, the weight of the entropy (None: tuned)"""
    target_entropy: Annotated[float, Field(le=math.log(2))] = -1.0
    """the entropy per action dimension that α is tuned towards; log 2 is the maximum"""
    action_prior: NonNegativeFloat = 1.0
    """the weight of a N(0, I) prior on actions; the paper has none"""
    gamma: UnitFloat = 0.9
    """γ, the discount factor"""
    tau: UnitFloat = 0.1
    """τ, the rate at which the target critics follow the critics"""
    actor_delay: PositiveInt = 2
    """d, updates for each step of the actor"""
    learning_rate: NonNegativeFloat = 0.01
    """λ, for every optimizer"""
    anneal_lr: bool = True
    """lower it linearly to zero over the second half of each stage; the paper does not"""
    weight_decay: UnitFloat = 0.0
    """AdamW's weight decay, which keeps a long run able to learn; the paper has none"""
    critic_norm: bool = False
    """layer-normalize the critics' features, which can saturate their GRUs; the paper does not"""
    hidden_size: Annotated[int, Field(ge=1, le=4096)] = 32
    """H, the size of the recurrent states and the hidden layers"""
    buffer_size: PositiveInt = 250
    """episodes kept for replay"""
    batch_size: PositiveInt = 32
    """B, episodes in a batch"""
    updates_per_episode: PositiveInt = 1
    """batches trained on after each episode"""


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
    cuda: bool = False
    """use the GPU if there is one"""
    torch_deterministic: bool = True
    """restrict cuDNN to deterministic algorithms"""
    num_threads: PositiveInt = 1
    """CPU threads"""
    compile: bool = False
    """use torch.compile on the forward model's step"""
    track: bool = False
    """send the logs to Weights & Biases"""
    wandb_project_name: str | None = None
    wandb_entity: str | None = None


@pydantic.dataclasses.dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args(RunArgs, AlgorithmArgs, EnvironmentArgs, CuriosityArgs):
    """Train recurrent SAC with curiosity. The defaults deviate from the paper where stated."""

    initial_format: int = 2  # a run that began in format 1 keeps that format's environments
    fill_defaults = pydantic.model_validator(mode="before")(lambda call: apply_defaults(call))

    def __post_init__(self) -> None:
        check_args(self)
        if not 0 < len(self.env_id) == len(self.total_episodes):
            raise RunError("--total-episodes needs one number for each stage in --env-id")


def train(args: Args) -> Agent:
    """Algorithm 1: collect an episode, then train on replayed episodes."""
    configure_process(args)
    torch.set_num_threads(args.num_threads)
    envs = make_stages(args)
    agent = Agent(envs[0], args)
    run = Run(agent, envs[0])
    stage_ends = list(accumulate(args.total_episodes))

    for episode_index in run.iterate(stage_ends[-1]):
        stage = bisect(stage_ends, episode_index)
        episode, result = collect_episode(envs[stage], agent)
        agent.replay.append(episode)
        agent.normalizer.update(episode.obs)

        remaining = (stage_ends[stage] - episode_index) / args.total_episodes[stage]
        eta_fraction = (1 + 3 * remaining) / 4 if args.anneal_bonus else 1
        lr_fraction = min(1, 2 * remaining) if args.anneal_lr else 1
        agent.set_learning_rate(lr_fraction * args.learning_rate)
        for index in range(args.updates_per_episode):
            update_index = episode_index * args.updates_per_episode + index
            metrics = update(agent, sample_batch(agent), update_index, eta_fraction)

        run.step += result.length
        run.log_episode(result, run.step)
        run.writer.add_scalar("charts/stage", stage, run.step)
        if episode_index % 10 == 0:  # keeps the log small
            run.log_metrics(metrics)
        if episode_index + 1 in stage_ends:
            run.log_route()
    for env in envs:
        env.close()
    return agent


def get_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that replace those of Args."""
    no_annealing = {"anneal_bonus": False, "anneal_lr": False}
    if flags.get("preset"):
        return no_annealing | {"eta": 1.0, "action_prior": 0.0, "max_grad_norm": 1e9}
    return no_annealing if flags.get("initial_format") == 1 else {}


# Collection


class Episode(NamedTuple):
    obs: Tensor  # [T + 1, O]
    action: Tensor  # [T + 1, A], in [-1, 1]; the last row of this and the next two is zero
    reward: Tensor  # [T + 1]
    terminated: Tensor  # [T + 1]; all zero in a truncated episode, which therefore bootstraps


@torch.inference_mode()
def collect_episode(env: FlatEnv, agent: Agent) -> tuple[Episode, EpisodeResult]:
    agent.eval()
    seed = int(torch.randint(2**31, ()))  # so that a checkpoint needs no environment state
    set_seed(seed)
    obs, info = env.reset(seed=seed)
    hidden = torch.zeros(1, agent.args.hidden_size, device=agent.device)
    action = torch.zeros(1, env.action_size, device=agent.device)

    observations, actions, rewards, terminations = [obs], [], [], []
    while "result" not in info:
        hidden, action = agent.act(hidden, action, torch.from_numpy(obs)[None].to(agent.device))
        actions.append(action[0].cpu().numpy())
        obs, reward, terminated, _, info = env.step(actions[-1])
        observations.append(obs)
        rewards.append(reward)
        terminations.append(terminated)

    columns = observations, actions + [0 * actions[0]], rewards + [0], terminations + [False]
    tensors = [torch.tensor(np.array(x, np.float32), device=agent.device) for x in columns]
    return Episode(*tensors), info["result"]


# The bonuses: P of Table 1. To add one, subclass Bonus and name it in BONUSES.

type Metrics = dict[str, Tensor]


class Transitions(NamedTuple):
    """M replayed transitions. No gradient flows from them into the forward model."""

    obs: Tensor  # o_t, normalized [M, O]
    action: Tensor  # a_t [M, A]
    next_obs: Tensor  # o_t+1 [M, O]
    hidden: Tensor  # h_t [M, H]
    next_hidden: Tensor  # h_t+1 [M, H]
    next_kl: Tensor  # KL[q(z_t+1) || p(z_t+1)] [M]
    error: Tensor  # of the prediction of o_t+1 [M]


class BonusOutput(NamedTuple):
    bonus: Tensor  # [M]
    loss: Tensor | None = None  # [M]; trains the bonus's parameters
    metrics: Metrics = {}  # [M] or scalars, by log tag


class Bonus(nn.Module):
    """No bonus. A subclass's parameters are trained, and saved with its buffers."""

    def __init__(self, env: FlatEnv, args: Args) -> None:
        super().__init__()
        self.args = args

    def forward(self, batch: Transitions) -> BonusOutput:
        return BonusOutput(torch.zeros_like(batch.error))


class HiddenStateCuriosity(Bonus):
    def forward(self, batch: Transitions) -> BonusOutput:
        return BonusOutput(batch.next_kl.clamp(0, 1))  # Eq. 14, clamped as in the text


class PredictionErrorCuriosity(Bonus):
    def forward(self, batch: Transitions) -> BonusOutput:
        # Deviation: Table 1 prints +log p, which would reward good predictions.
        return BonusOutput(batch.error)


class ConstantBonus(Bonus):
    """A control, which rewards only survival."""

    def forward(self, batch: Transitions) -> BonusOutput:
        return BonusOutput(torch.ones_like(batch.error))


BONUSES = {
    "hidden_state": HiddenStateCuriosity,
    "prediction_error": PredictionErrorCuriosity,
    "constant": ConstantBonus,
    "none": Bonus,
}


# Losses. A batch has one row for each observation: x[batch.t] is x_t, and x[batch.t + 1] is x_t+1.


def update(
    agent: Agent, batch: Batch, update_index: int, eta_fraction: float = 1
) -> dict[str, float]:
    """The training half of Algorithm 1. Each loss trains only its own optimizer's parameters."""
    args = agent.args
    agent.train()
    losses, metrics = compute_losses(agent, batch, eta_fraction)
    should_step = {"alpha": args.alpha is None, "actor": update_index % args.actor_delay == 0}
    # Deviation: the actor steps before the critics, so that one pass through them serves both.
    for name, loss in losses.items():
        metrics[f"losses/{name}_loss"] = loss
        if should_step.get(name, True):
            optimizer = agent.optimizers[name]
            optimizer.zero_grad()
            loss.backward(inputs=get_trained_parameters(optimizer))
            if name == "model":  # Deviation: a confident, wrong prior causes gradient spikes
                nn.utils.clip_grad_norm_(agent.model.parameters(), args.max_grad_norm)
            optimizer.step()
    for target, source in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
        target.lerp_(source.detach(), args.tau)
    values = {tag: value.item() for tag, value in metrics.items()}
    check_finite(values)
    return values


def compute_losses(
    agent: Agent, batch: Batch, eta_fraction: float = 1
) -> tuple[dict[str, Tensor], Metrics]:
    """Return the losses, under the names of their optimizers, and the metrics."""
    args, t = agent.args, batch.t
    hidden, kl, error = agent.model(batch)  # [N, H], [N], [M]
    # Deviation: the KL of each episode's last observation counts, or its bonus would never fall.
    losses = {"model": args.beta * batch.mean(kl) + batch.mean(error)}  # Eq. 13, the free energy

    policy_action, log_prob = agent.actor(hidden.detach())  # [N, A], [N]
    entropy = -batch.mean(log_prob[t])
    alpha = agent.log_alpha.detach().exp() if args.alpha is None else kl.new_tensor(args.alpha)
    losses["alpha"] = agent.log_alpha * (entropy.detach() - args.target_entropy)  # Eq. 2

    transitions = make_transitions(batch, hidden.detach(), kl.detach(), error.detach())
    bonus, bonus_loss, bonus_metrics = agent.bonus(transitions)
    if "bonus" in agent.optimizers:
        if bonus_loss is None:
            raise RunError("a bonus with parameters must return a loss")
        losses["bonus"] = batch.mean(bonus_loss)

    with torch.no_grad():
        eta = eta_fraction * compute_eta(batch.mean(bonus.abs()), args)
        reward = batch.reward[t] + eta * bonus  # [M]
        _, target_q1 = agent.targets[0](batch, policy_action)
        _, target_q2 = agent.targets[1](batch, policy_action)
        # Deviation: the entropy is added, as in SAC and Eq. 1; Eq. 3 prints a minus.
        soft_value = torch.minimum(target_q1, target_q2) - alpha * log_prob  # [N]
        td_target = reward + args.gamma * (1 - batch.terminated[t]) * soft_value[t + 1]  # Eq. 3

    q1, policy_q1 = agent.critics[0](batch, policy_action)
    q2, policy_q2 = agent.critics[1](batch, policy_action)
    critic_loss = (q1[t] - td_target).square() + (q2[t] - td_target).square()  # Eq. 4
    prior_loss = args.action_prior * compute_prior_loss(policy_action)
    actor_loss = prior_loss - torch.minimum(policy_q1, policy_q2)
    losses["actor"] = batch.mean(actor_loss[t]) - alpha * entropy  # Eq. 1
    # update() steps in this order, and the actor's gradient needs the critics' current weights.
    losses["critics"] = batch.mean(critic_loss)

    metrics = bonus_metrics | {
        "losses/alpha": alpha,
        "losses/entropy": entropy,
        "losses/q_value": q1[t],
        "curiosity/eta": eta,
        "curiosity/bonus": bonus,
        "curiosity/kl": transitions.next_kl,
        "curiosity/prediction_error": error,
        "curiosity/clamped_share": (transitions.next_kl > 1).float(),
    }
    return losses, {tag: batch.mean(value) for tag, value in metrics.items()}


def make_transitions(batch: Batch, hidden: Tensor, kl: Tensor, error: Tensor) -> Transitions:
    t = batch.t
    obs, next_obs = batch.obs[t], batch.obs[t + 1]
    return Transitions(obs, batch.action[t], next_obs, hidden[t], hidden[t + 1], kl[t + 1], error)


def compute_eta(mean_bonus: Tensor, args: Args) -> Tensor:
    if args.eta is not None:
        return mean_bonus.new_tensor(args.eta)
    # Deviation: η is tuned, because the KL is at first too small to reward exploration.
    return torch.where(mean_bonus > 0, args.target_curiosity / mean_bonus.clamp(min=1e-6), 0)


def compute_prior_loss(action: Tensor) -> Tensor:  # [N, A] -> [N]
    # Deviation: Eq. 14's imitation term, which the paper leaves unused, is a N(0, I) prior here.
    return 0.5 * action.square().sum(-1)


def compute_kl(posterior: Gaussian, prior: Gaussian) -> Tensor:
    """KL[q || p]: [N, Z] -> [N]."""
    # Deviation: as in the authors' code, this and the actor's log_prob are means over dimensions.
    q = Normal(posterior.mean, posterior.std.clamp(min=1e-8), validate_args=False)
    p = Normal(prior.mean, prior.std.clamp(min=1e-8), validate_args=False)
    return kl_divergence(q, p).mean(-1)


# Networks. Tables 2 to 8 list their layers.


class VRNN(nn.Module):
    """The forward model of Figure 2."""

    def __init__(self, env: FlatEnv, args: Args) -> None:
        super().__init__()
        size = args.hidden_size
        self.latent_size = args.latent_size
        self.obs_in = make_encoder(env, size)
        self.action_in = make_mlp(env.action_size, size)
        self.prior = GaussianHead(2 * size, args)
        self.posterior = GaussianHead(2 * size + get_feature_size(self.obs_in, env), args)
        self.gru = nn.GRUCell(args.latent_size, size)
        self.obs_out = make_decoder(env, size)
        self.error_weights = nn.Buffer(make_error_weights(env), persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return h_t [N, H], the KL [N], and the error in predicting o_t+1 [M]."""
        previous_action = self.action_in(batch.action.roll(1, 0))  # a_t-1, or 0 at t = 0: see Batch
        obs = self.obs_in(batch.obs)
        noise = torch.randn(len(obs), self.latent_size, device=obs.device)
        hidden, mean, std = batch.unroll(self.unroll, previous_action, obs, noise)
        prior = self.prior(batch.get_previous(hidden), previous_action)
        kl = compute_kl(Gaussian(mean, std), prior)
        action = previous_action[batch.t + 1]  # a_t
        prediction = self.obs_out(torch.cat([hidden[batch.t], action], -1))
        return hidden, kl, self.compute_error(prediction, batch.obs[batch.t + 1])

    def step(self, hidden: Tensor, action: Tensor, obs: Tensor, noise: Tensor) -> list[Tensor]:
        """From h_t-1 and the encoded a_t-1 and o_t, return h_t and q(z_t)'s mean and std."""
        mean, std = self.posterior(hidden, action, obs)
        latent = torch.addcmul(mean, std, noise)  # z_t ~ q
        return [self.gru(latent, hidden), mean, std]

    def unroll(self, actions: Tensor, observations: Tensor, noises: Tensor) -> list[Tensor]:
        """Apply `step` along the first axis of [T + 1, B, ...], from h = 0."""
        hidden = noises.new_zeros(noises.shape[1], self.gru.hidden_size)
        hiddens, means, stds = [], [], []
        for action, obs, noise in zip(actions, observations, noises, strict=True):
            hidden, mean, std = self.step(hidden, action, obs, noise)
            hiddens.append(hidden)
            means.append(mean)
            stds.append(std)
        return [torch.stack(hiddens), torch.stack(means), torch.stack(stds)]

    def compute_error(self, prediction: Tensor, obs: Tensor) -> Tensor:  # [M, O] -> [M]
        # Deviation: the paper names no likelihood, and its code uses a cross-entropy.
        return (prediction - obs).square() @ self.error_weights


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor


class GaussianHead(nn.Module):
    """Table 3: the prior or the posterior."""

    def __init__(self, input_size: int, args: Args) -> None:
        super().__init__()
        size, latent_size = args.hidden_size, args.latent_size
        self.mean = make_mlp(input_size, size).extend([nn.Linear(size, latent_size), nn.Tanh()])
        self.std = make_mlp(input_size, size).extend([nn.Linear(size, latent_size), nn.Softplus()])

    def forward(self, *inputs: Tensor) -> Gaussian:
        features = torch.cat(inputs, -1)
        return Gaussian(self.mean(features), self.std(features))


class Actor(nn.Module):
    """Table 6. Its only input is the forward model's hidden state."""

    def __init__(self, action_size: int, size: int) -> None:
        super().__init__()
        self.h_in = make_mlp(size, size, size, size, size)
        self.mean = nn.Linear(size, action_size)
        self.std = nn.Sequential(nn.Linear(size, action_size), nn.Softplus())

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Sample actions in [-1, 1] [N, A], with their mean log-probability per dimension [N]."""
        features = self.h_in(hidden)
        mean = self.mean(features)
        std = self.std(features) + 1e-6
        noise = torch.randn_like(mean)
        action = torch.tanh(mean + std * noise)
        tanh_slope = 1 - action.square() + 1e-6
        log_prob = -0.5 * noise.square() - (std * math.sqrt(2 * math.pi) * tanh_slope).log()
        return action, log_prob.mean(-1)


class Critic(nn.Module):
    """Tables 7 and 8. It has a recurrent state of its own."""

    def __init__(self, env: FlatEnv, args: Args) -> None:
        super().__init__()
        size = args.hidden_size
        self.obs_in = make_encoder(env, size)
        feature_size = get_feature_size(self.obs_in, env)
        layer_norm = nn.LayerNorm(feature_size, elementwise_affine=False)
        self.norm = layer_norm if args.critic_norm else nn.Identity()
        self.action_in = make_mlp(env.action_size, size)
        self.gru = nn.GRU(feature_size + size, size)
        self.q_out = nn.Sequential(make_mlp(size, size), nn.Linear(size, 1), nn.Flatten(0))

    def forward(self, batch: Batch, policy_action: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q of the replayed actions [N], and of `policy_action` after the same history."""
        obs = self.norm(self.obs_in(batch.obs))
        replayed_input = torch.cat([obs, self.action_in(batch.action)], -1)
        (hidden,) = batch.unroll(lambda padded: self.gru(padded)[:1], replayed_input)
        policy_input = torch.cat([obs, self.action_in(policy_action)], -1)
        policy_hidden, _ = self.gru(policy_input[None], batch.get_previous(hidden)[None])
        return self.q_out(hidden), self.q_out(policy_hidden[0])


def make_mlp(*sizes: int) -> nn.Sequential:
    """Linear layers, each followed by a PReLU."""
    mlp = nn.Sequential()
    for input_size, output_size in pairwise(sizes):
        mlp.extend([nn.Linear(input_size, output_size), nn.PReLU()])
    return mlp


def make_encoder(env: FlatEnv, size: int) -> nn.Module:
    if env.image_shapes:
        return ImageEncoder(env, size)
    return make_mlp(env.obs_size, 2 * size, 2 * size)


def make_decoder(env: FlatEnv, size: int) -> nn.Module:
    if env.image_shapes:
        return ImageDecoder(env, size)
    return nn.Sequential(make_mlp(2 * size, size, size), nn.Linear(size, env.obs_size))


class ImageEncoder(nn.Module):
    """Table 2. `speed_in` takes all values after the first image, which in a maze is the speed."""

    def __init__(self, env: FlatEnv, size: int) -> None:
        super().__init__()
        self.image_shape = height, width, channels = env.image_shapes[0]
        self.part_sizes = [env.part_sizes[0], sum(env.part_sizes[1:])]
        pool = nn.AvgPool2d(3, stride=2, padding=1)
        self.image_in = nn.Sequential(make_conv(channels), nn.PReLU(), pool)
        if (height, width) != (8, 8):  # the paper's size
            for _ in range(count_extra_layers(env)):
                self.image_in.extend([make_conv(16), nn.PReLU(), pool])
            self.image_in.append(nn.AdaptiveAvgPool2d(4))
        self.image_in.extend([MatmulConv2d(16, 16, side=4), nn.PReLU(), pool])
        self.image_in.extend([nn.Flatten(), make_mlp(64, size)])
        self.speed_in = make_mlp(self.part_sizes[1], size)

    def forward(self, obs: Tensor) -> Tensor:  # [N, O] -> [N, 2H]
        pixels, speed = obs.split(self.part_sizes, -1)
        image = (2 * pixels - 1).unflatten(1, self.image_shape).movedim(-1, 1)
        return torch.cat([self.image_in(image), self.speed_in(speed)], -1)


class ImageDecoder(nn.Module):
    """Tables 4 and 5."""

    def __init__(self, env: FlatEnv, size: int) -> None:
        super().__init__()
        height, width, channels = env.image_shapes[0]
        self.image_out = nn.Sequential(
            make_mlp(2 * size, 16),
            nn.Unflatten(1, (4, 2, 2)),
            MatmulConv2d(4, 16, side=2),
            nn.PReLU(),
            MatmulConv2d(16, 16, side=2, upsample=2),
            nn.PReLU(),
            MatmulConv2d(16, 16, side=4, upsample=2),
            nn.PReLU(),
        )
        if (height, width) != (8, 8):
            for _ in range(count_extra_layers(env)):
                self.image_out.extend([nn.Upsample(scale_factor=2), make_conv(16), nn.PReLU()])
            self.image_out.append(nn.Upsample((height, width), mode="bilinear"))
        # Deviation: a sigmoid keeps the pixels in their range.
        activation = nn.Sigmoid() if has_unit_image(env) else nn.Identity()
        self.pixel_out = nn.Sequential(nn.Linear(16, channels), activation)  # a 1×1 convolution
        speed_size = sum(env.part_sizes[1:])
        self.speed_out = nn.Sequential(make_mlp(2 * size, size, size), nn.Linear(size, speed_size))

    def forward(self, features: Tensor) -> Tensor:  # [M, 2H] -> [M, O]
        image = self.pixel_out(self.image_out(features).movedim(1, -1))
        return torch.cat([image.flatten(1), self.speed_out(features)], -1)


def make_conv(input_channels: int) -> nn.Module:
    return nn.Conv2d(input_channels, 16, 3, padding=1, padding_mode="reflect")


class Agent(nn.Module):
    """All state that a checkpoint holds: the networks, normalizer, optimizers and replay."""

    def __init__(self, env: FlatEnv, args: Args) -> None:
        super().__init__()
        self.args = args
        self.device = get_device(args)
        self.model = VRNN(env, args)
        self.actor = Actor(env.action_size, args.hidden_size)
        self.critics = nn.ModuleList([Critic(env, args), Critic(env, args)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.bonus = BONUSES[args.curiosity](env, args)
        self.normalizer = make_normalizer(env)
        self.normalization = "none in [0, 1]" if has_unit_image(env) else "running statistics"
        self.replay: deque[Episode] = deque(maxlen=args.buffer_size)
        initialize_bonus(self.bonus, env)
        self.to(self.device)

        adam = partial(torch.optim.AdamW, lr=args.learning_rate, fused=True)
        self.optimizers = {"alpha": adam([self.log_alpha], weight_decay=0)}
        for name in "model", "actor", "critics", "bonus":  # each needs a loss of the same name
            parameters = list(self.get_submodule(name).parameters())
            if any(parameter.requires_grad for parameter in parameters):
                self.optimizers[name] = adam(parameters, weight_decay=args.weight_decay)
        if args.compile:
            self.model.step = torch.compile(self.model.step, dynamic=True)  # type: ignore

    def act(self, hidden: Tensor, action: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From h_t-1, a_t-1 and o_t, return h_t and a_t."""
        action_features = self.model.action_in(action)
        obs_features = self.model.obs_in(self.normalizer(obs))
        noise = torch.randn(len(obs), self.args.latent_size, device=self.device)
        hidden, _, _ = self.model.step(hidden, action_features, obs_features, noise)
        action, _ = self.actor(hidden)
        return hidden, action

    def set_learning_rate(self, learning_rate: float) -> None:
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate

    def get_extra_state(self) -> list[tuple[Tensor, ...]]:
        return [tuple(episode) for episode in self.replay]

    def set_extra_state(self, state: list[tuple[Tensor, ...]]) -> None:
        self.replay.clear()
        for tensors in state:
            self.replay.append(Episode(*[tensor.to(self.device) for tensor in tensors]))


# Replay


class Batch:
    """Whole episodes, concatenated, with one row for each observation.

    row      0    1    2   | 3    4
    obs      o_0  o_1  o_2 | o_0  o_1
    action   a_0  a_1  0   | a_0  0      the zero that ends an episode is a_-1 of the next
    reward   r_0  r_1  0   | r_0  0
    t        0    1        | 3           the rows that begin a transition
    """

    def __init__(self, episodes: list[Episode], draw_counts: list[int]) -> None:
        self.obs = torch.cat([episode.obs for episode in episodes])  # [N, O]
        self.action = torch.cat([episode.action for episode in episodes])
        self.reward = torch.cat([episode.reward for episode in episodes])
        self.terminated = torch.cat([episode.terminated for episode in episodes])
        lengths = [len(episode.obs) for episode in episodes]
        self.time = torch.cat([torch.arange(length) for length in lengths]).to(self.obs.device)
        self.t = self.time.roll(-1).nonzero()[:, 0]  # [M]
        episode_index = (self.time == 0).cumsum(0) - 1  # [N]
        self.padded_shape = max(lengths), len(lengths)  # T + 1, B
        self.padded_index = self.time * len(lengths) + episode_index
        self.weight = self.obs.new_tensor(draw_counts)[episode_index]  # a repeat is computed once

    def mean(self, values: Tensor) -> Tensor:
        """Average over observations [N] or transitions [M]. A scalar is returned as it is."""
        if values.ndim == 0:
            return values
        weight = self.weight if len(values) == len(self.weight) else self.weight[self.t]
        return values @ weight / weight.sum()

    def unroll(self, recurrence: Callable, *inputs: Tensor) -> list[Tensor]:
        """Pad each input from [N, X] to [T + 1, B, X], apply `recurrence`, and drop the padding."""
        padded_inputs = []
        for rows in inputs:
            padded = rows.new_zeros(math.prod(self.padded_shape), rows.shape[1])
            padded.index_copy_(0, self.padded_index, rows)
            padded_inputs.append(padded.unflatten(0, self.padded_shape))
        outputs = recurrence(*padded_inputs)
        return [output.flatten(0, 1).index_select(0, self.padded_index) for output in outputs]

    def get_previous(self, hidden: Tensor) -> Tensor:  # h_t -> h_t-1, where h_-1 = 0
        return hidden.roll(1, 0) * (self.time > 0)[:, None]


def sample_batch(agent: Agent) -> Batch:
    """Draw episodes uniformly. Drawn by length, those with an early exit would be undertrained."""
    # Deviation: as in the authors' code, a batch has at most as many episodes as the replay.
    batch_size = min(agent.args.batch_size, len(agent.replay))
    draw_counts = Counter(torch.randint(len(agent.replay), (batch_size,)).tolist())
    batch = Batch([agent.replay[index] for index in draw_counts], list(draw_counts.values()))
    batch.obs = agent.normalizer(batch.obs)
    return batch


# Environments, and fitting the networks to them

DEFAULT_STEP_LIMIT = 2000
SUMMARY_WINDOW = 10  # episodes


def make_env(args: Args, stage: int = -1, on_frame: Callable | None = None) -> FlatEnv:
    """Make a stage's environment, with flat observations and flat actions in [-1, 1]."""
    env = make_gym_env(args.env_id[stage], args, render=bool(on_frame))
    space: Any = env.action_space
    if not (is_bounded_box(space, args) and np.issubdtype(space.dtype, np.floating)):
        raise RunError(f"actions must be a bounded Box of floats, not {space}")

    def scale_action(action: np.ndarray) -> np.ndarray:
        check_finite({"action": action})
        scaled = space.low + (action.reshape(space.shape) + 1) / 2 * (space.high - space.low)
        return scaled.clip(space.low, space.high).astype(space.dtype)

    env = gym.wrappers.TransformAction(env, scale_action, Box(-1, 1, (space.low.size,)))
    return FlatEnv(env, on_frame, find_images=True)


def make_stages(args: Args) -> list[FlatEnv]:
    envs = [make_env(args, stage) for stage in range(len(args.env_id))]
    shapes = [(env.image_shapes, env.obs_size, env.action_size) for env in envs]
    if any(shape != shapes[0] for shape in shapes):
        raise RunError(f"the stages' image, observation and action sizes do not match: {shapes}")
    step_limit = envs[0].get_wrapper_attr("_max_episode_steps")
    with suppress(AttributeError):
        step_limit = min(step_limit, envs[0].get_wrapper_attr("max_steps"))  # a maze's own limit
    episode_count = min(args.buffer_size, sum(args.total_episodes))
    byte_count = 4 * episode_count * min(step_limit, 100_000) * envs[0].obs_size
    check_memory(f"--buffer-size {args.buffer_size} episodes of {step_limit} steps", byte_count)
    return envs


def play_episode(agent: Agent, on_frame: Callable | None = None) -> EpisodeResult:
    """Sample an episode of the last stage, without learning. `on_frame` receives each RGB frame."""
    with closing(make_env(agent.args, on_frame=on_frame)) as env:
        return collect_episode(env, agent)[1]


def has_unit_image(env: FlatEnv) -> bool:
    """Whether the observation begins with an image in [0, 1], as in a maze."""
    return bool(env.image_shapes) and bool(find_unit_values(env)[: env.part_sizes[0]].all())


def find_unit_values(env: FlatEnv) -> Tensor:
    return torch.tensor((env.observation_space.low == 0) & (env.observation_space.high <= 1))


def make_normalizer(env: FlatEnv) -> ObsNormalizer:
    normalizer = ObsNormalizer(env)
    if has_unit_image(env):  # as in the paper, the image and the speed keep their scale
        normalizer.freeze(find_unit_values(env))
    return normalizer


def make_error_weights(env: FlatEnv) -> Tensor:
    """Weight each value's squared error, so that their sum is a mean."""
    if not env.image_shapes:
        return torch.full((env.obs_size,), 1 / env.obs_size)
    pixel_count = env.part_sizes[0]
    # The speed's 0.02 follows the authors' code. The pixels' 4 measures them as if in [-1, 1].
    weights = torch.full((env.obs_size,), 0.02 / max(1, env.obs_size - pixel_count))
    weights[:pixel_count] = 4 / pixel_count
    return weights


def count_extra_layers(env: FlatEnv) -> int:
    """How often the image must be halved to reach the paper's 8 pixels a side."""
    return int(math.log2(min(env.image_shapes[0][:2]) / 8))


def get_feature_size(encoder: nn.Module, env: FlatEnv) -> int:
    return encoder(torch.zeros(2, env.obs_size)).shape[1]  # also initializes any lazy layers


def initialize_bonus(bonus: Bonus, env: FlatEnv) -> None:
    """Give any lazy layers their sizes."""
    if any(map(nn.parameter.is_lazy, bonus.parameters())):
        obs, action = torch.zeros(2, env.obs_size), torch.zeros(2, env.action_size)
        hidden, error = torch.zeros(2, bonus.args.hidden_size), torch.zeros(2)
        bonus.eval()(Transitions(obs, action, obs, hidden, hidden, error, error))


def get_trained_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]


# Speed


class MatmulConv2d(nn.Conv2d):
    """Bilinear upsampling and a reflect-padded 3×3 convolution, as two matrix products.

    The first applies the kernel's three rows along each image row. The second sums the results
    that each output row needs. On images this small, an update takes a sixth less time.
    """

    def __init__(self, input_channels: int, channels: int, side: int, upsample: int = 1) -> None:
        super().__init__(input_channels, channels, 3, padding=1, padding_mode="reflect")
        identity = torch.eye(side)[None]
        upsampled = F.interpolate(identity, side * upsample, mode="linear", align_corners=True)
        taps = F.pad(upsampled, (1, 1), mode="reflect")[0].unfold(1, 3, 1)  # [in, out, 3]
        self.taps = nn.Buffer(taps.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        input_side, output_side, _ = self.taps.shape
        if count == 1 and input_side == output_side:  # for one image, the kernel matrix costs more
            return super().forward(images)
        kernel = torch.einsum("pqj,ocij->pciqo", self.taps, self.weight).flatten(2).flatten(0, 1)
        rows = (images.movedim(1, -1).flatten(2) @ kernel).view(count, 3 * input_side, -1)
        rows = torch.bmm(self.taps.transpose(0, 1).flatten(1).expand(count, -1, -1), rows)
        rows += self.bias.repeat(output_side)  # type: ignore[union-attr]
        return rows.view(count, output_side, output_side, -1).movedim(-1, 1)


# Checkpoint compatibility


def get_fixed_args(args: Args) -> dict[str, Any]:
    """Return the settings that a resumed run must match. The last stage may be extended."""
    fixed = asdict(args) | {"total_episodes": (*args.total_episodes[:-1], "any")}
    return {name: fixed[name] for name in fixed if name not in MUTABLE_ARGS}


def migrate_checkpoint(checkpoint: dict[str, Any], agent: Agent) -> None:
    """Convert format 1, which did not normalize observations."""
    agent.normalizer.freeze()
    checkpoint["agent"] |= agent.normalizer.state_dict(prefix="normalizer.")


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
