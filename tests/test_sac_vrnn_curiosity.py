"""The SAC script's method: the forward model, the losses and replay."""

import copy
import math
from collections import deque
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import read_scalars, start_sac
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence
from torch.testing import assert_close

import sac_vrnn_curiosity as sac


def make_batch(episodes):
    return sac.Batch(list(episodes), [1] * len(episodes))


def compute_gradients(loss, module):
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def compute_td_targets(agent, batch, target_q):
    """Runs compute_losses with constant critics, and recovers Eq. 3 from the gradient of Eq. 4."""
    q = torch.zeros(len(batch.obs), requires_grad=True)
    for critic, target in zip(agent.critics, agent.targets, strict=True):
        critic.forward = lambda *_: (q, q)
        target.forward = lambda *_: (None, torch.full_like(q, target_q))
    losses, _ = sac.compute_losses(agent, batch)
    (gradient,) = torch.autograd.grad(losses["critics"], q)
    weight = batch.weight[batch.t]
    return -gradient[batch.t] / 4 * weight.sum() / weight


@pytest.fixture
def fixed_noise(monkeypatch):
    def make_noise(*shape, **_):
        return torch.linspace(-1, 1, shape[-1]).expand(*shape)

    monkeypatch.setattr(torch, "randn", make_noise)
    monkeypatch.setattr(torch, "randn_like", lambda tensor: make_noise(*tensor.shape))


def test_replay_reproduces_the_hidden_states_of_acting_after_the_buffer_wraps(fixed_noise):
    _, agent = start_sac(0, buffer_size=3, traps=True)
    acting_states, act = deque(maxlen=3), agent.act

    def act_and_record(*inputs):
        hidden, action = act(*inputs)
        acting_states[-1].append(hidden)
        return hidden, action

    agent.act = act_and_record
    for step_limit in 5, 9, 4, 7, 2:
        acting_states.append([])
        env = sac.make_env(replace(agent.args, max_episode_steps=step_limit))
        agent.replay.append(sac.collect_episode(env, agent)[0])
    batch = make_batch(agent.replay)
    hidden = agent.model(batch)[0][batch.t]
    assert_close(hidden, torch.cat(sum(acting_states, [])))
    assert_close(agent.actor(hidden)[0], batch.action[batch.t])


def test_the_actor_trains_on_states_that_depend_on_o_t_and_nothing_later(fixed_noise):
    _, agent = start_sac(1)
    states = []
    agent.actor.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    batch = make_batch(agent.replay)
    sac.compute_losses(agent, batch)
    batch.obs[2] = 1 - batch.obs[2]
    sac.compute_losses(agent, batch)
    assert (states[0] != states[1]).any(-1)[:3].tolist() == [False, False, True]


def test_the_losses_match_algorithm_1_computed_step_by_step(fixed_noise):
    _, agent = start_sac(2, eta=0.7, beta=0.2, alpha=0.3, max_episode_steps=4, latent_size=5)
    agent.targets = start_sac(0)[1].critics[::-1]
    episodes = [agent.replay[0], sac.Episode(*(x[-3:].clone() for x in agent.replay[1]))]
    episodes[1].terminated[1] = 1
    model, kls, errors, critic_losses, actor_losses = agent.model, [], [], [], []

    def compute_q_values(critics, episode, t, action):
        obs, actions = episode.obs[: t + 1].clone(), torch.cat([episode.action[:t], action])
        for critic in critics:
            inputs = torch.cat([critic.obs_in(obs), critic.action_in(actions)], -1)
            yield critic.q_out(critic.gru(inputs)[0][-1:])

    for episode in episodes:
        hidden, previous_action, steps = torch.zeros(1, 32), model.action_in(torch.zeros(1, 2)), []
        for obs, action in zip(episode.obs.clone(), episode.action.clone(), strict=True):
            prior = Normal(*model.prior(hidden, previous_action))
            posterior = Normal(*model.posterior(hidden, previous_action, model.obs_in(obs[None])))
            hidden = model.gru(posterior.mean + posterior.stddev * torch.randn(1, 5), hidden)
            previous_action = model.action_in(action[None])
            kls.append(kl_divergence(posterior, prior).mean())
            prediction = model.obs_out(torch.cat([hidden, previous_action], -1))[0]
            steps.append((kls[-1], *agent.actor(hidden), prediction))
        for t, (_, action, log_prob, prediction) in enumerate(steps[:-1]):
            next_kl, next_action, next_log_prob, _ = steps[t + 1]
            residual = prediction - episode.obs[t + 1]
            errors.append((2 * residual[:-1]).square().mean() + 0.02 * residual[-1].square())
            value = min(compute_q_values(agent.targets, episode, t + 1, next_action))
            value = (1 - episode.terminated[t]) * (value - 0.3 * next_log_prob)
            target = episode.reward[t] + 0.7 * next_kl.clamp(max=1) + 0.9 * value
            q_values = compute_q_values(agent.critics, episode, t, episode.action[t, None])
            critic_losses.append(sum((q - target) ** 2 for q in q_values))
            policy_q = min(compute_q_values(agent.critics, episode, t, action))
            actor_losses.append(0.3 * log_prob - policy_q + action.square().sum() / 2)

    losses, _ = sac.compute_losses(agent, make_batch(episodes))
    assert_close(losses["model"], 0.2 * torch.stack(kls).mean() + torch.stack(errors).mean())
    assert_close(losses["critics"], torch.stack(critic_losses).mean())
    assert_close(losses["actor"], torch.stack(actor_losses).mean())


@pytest.mark.parametrize("truncate, expected", [("true", 10), ("false", 1)])
def test_only_a_truncated_episode_bootstraps(truncate, expected):
    env_kwargs = f'{{"truncate": {truncate}}}'
    _, agent = start_sac(1, env_id=("Counting-v0",), env_kwargs=env_kwargs, alpha=0, eta=0)
    targets = compute_td_targets(agent, make_batch(agent.replay), target_q=10)
    assert targets.tolist() == pytest.approx([10, 10, expected])


def test_an_episode_is_independent_of_the_next_episodes_first_observation(fixed_noise):
    _, agent = start_sac(2)
    batch, row_count = make_batch(agent.replay), len(agent.replay[0].obs)
    _, kl, error = agent.model(batch)
    batch.obs[row_count] = 0.5
    _, new_kl, new_error = agent.model(batch)
    assert torch.equal(kl[:row_count], new_kl[:row_count]) and kl[row_count] != new_kl[row_count]
    assert torch.equal(error[: row_count - 1], new_error[: row_count - 1])


def test_extra_padding_with_large_values_changes_nothing(fixed_noise, monkeypatch):
    _, agent = start_sac()
    batch = make_batch(agent.replay)
    expected = sum(sac.compute_losses(agent, batch)[0].values())
    batch.padded_shape = batch.padded_shape[0] + 5, 4
    new_zeros = torch.Tensor.new_zeros

    def make_large_padding(tensor, row_count, column_count):
        return new_zeros(tensor, row_count, column_count) + 1e6 * (row_count > 4)

    monkeypatch.setattr(torch.Tensor, "new_zeros", make_large_padding)
    actual = sum(sac.compute_losses(agent, batch)[0].values())
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, agent), compute_gradients(expected, agent))


@pytest.mark.parametrize("name", ["model", "alpha", "actor", "critics"])
def test_each_loss_trains_only_its_own_network(name, monkeypatch):
    _, agent = start_sac()
    losses, _ = sac.compute_losses(agent, make_batch(agent.replay))
    monkeypatch.setattr(sac, "compute_losses", lambda *_: ({name: losses[name]}, {}))
    sac.update(agent, None, 0)
    for key, parameter in agent.named_parameters():
        is_reached = parameter.grad is not None and parameter.grad.any()
        assert is_reached == key.removeprefix("log_").startswith(name)


def test_a_gradient_spike_is_clipped_before_the_optimizer():
    _, agent = start_sac()
    nn.init.constant_(agent.model.prior.std[2].bias, -7)
    assert sac.update(agent, make_batch(agent.replay), 0)["curiosity/kl"] > 1e4
    momentum = [state["exp_avg"] for state in agent.optimizers["model"].state.values()]
    assert nn.utils.get_total_norm(momentum).item() == pytest.approx(0.1 * 5, rel=1e-3)


def test_weight_decay_applies_to_the_networks_and_not_to_alpha(fixed_noise):
    agents = []
    for weight_decay in 0, 0.5:
        _, agent = start_sac(weight_decay=weight_decay)
        nn.init.constant_(agent.log_alpha, -2)
        initial = copy.deepcopy(agent)
        sac.update(agent, make_batch(agent.replay), 0)
        agents.append(agent)
    for name in "model", "actor", "critics":
        before, plain, decayed = (
            nn.utils.parameters_to_vector(getattr(x, name).parameters()) for x in (initial, *agents)
        )
        assert_close(decayed, plain - 0.5 * 0.01 * before)
    assert agents[0].log_alpha == agents[1].log_alpha


@pytest.mark.parametrize("critic_norm", [False, True])
def test_only_normalized_critics_are_invariant_to_feature_scale(critic_norm):
    _, agent = start_sac(critic_norm=critic_norm)
    batch = make_batch(agent.replay)
    for critic in *agent.critics, *agent.targets:
        before = torch.cat(critic(batch, batch.action))
        critic.obs_in.register_forward_hook(lambda _, __, features: 100 * features)
        after = torch.cat(critic(batch, batch.action))
        assert torch.allclose(after, before, atol=1e-3) == critic_norm


def test_an_odd_update_skips_the_actor_but_moves_the_targets_and_alpha():
    _, agent = start_sac(tau=0.25)
    initial = copy.deepcopy(agent)
    sac.update(agent, make_batch(agent.replay), 1)
    assert_close(agent.actor.state_dict(), initial.actor.state_dict())
    for name, target in agent.targets.named_parameters():
        before, critic = initial.targets.get_parameter(name), agent.critics.get_parameter(name)
        assert_close(target, 0.75 * before + 0.25 * critic)
    assert agent.log_alpha < 0  # an untrained actor's entropy is above -1


@pytest.mark.parametrize(
    "curiosity, expected",
    [
        ("hidden_state", [0.5, 1]),
        ("prediction_error", [2, 0.25]),
        ("constant", [1, 1]),
        ("none", [0, 0]),
    ],
)
def test_each_bonus_matches_table_1(curiosity, expected):
    batch = sac.Transitions(*[None] * 5, torch.tensor([0.5, 3]), torch.tensor([2, 0.25]))
    assert sac.BONUSES[curiosity](None, None)(batch).bonus.tolist() == expected


@pytest.mark.parametrize("curiosity", sac.BONUSES)
def test_a_tuned_eta_gives_the_target_mean(curiosity):
    _, agent = start_sac(2, curiosity=curiosity, target_curiosity=0.4, gamma=0)
    batch = sac.Batch(list(agent.replay), [3, 1])
    intrinsic_reward = compute_td_targets(agent, batch, target_q=0) - batch.reward[batch.t]
    expected = 0 if curiosity == "none" else 0.4
    assert batch.mean(intrinsic_reward).item() == pytest.approx(expected, abs=1e-5)


def test_the_paper_preset_gives_the_papers_values_unless_overridden():
    args = sac.parse_args("--preset paper --action-prior 1".split())
    assert args == sac.Args(preset="paper", action_prior=1)
    assert (args.eta, args.action_prior, sac.Args(preset="paper").action_prior) == (1, 1, 0)


def test_eta_and_the_learning_rate_anneal_within_each_stage(tmp_path, monkeypatch):
    schedule, update = [], sac.update

    def update_and_record(agent, *inputs):
        metrics = update(agent, *inputs)
        rates = {optimizer.param_groups[0]["lr"] for optimizer in agent.optimizers.values()}
        schedule.append((metrics["curiosity/eta"], *rates))
        return metrics

    monkeypatch.setattr(sac, "update", update_and_record)
    flags = {"env_id": ("Counting-v0",) * 2, "total_episodes": (4, 1), "eta": 16}
    sac.train(sac.Args(run_dir=str(tmp_path), **flags))
    assert schedule == [(16, 0.01), (13, 0.01), (10, 0.01), (7, 0.005), (16, 0.01)]


def test_eta_is_zero_without_a_bonus():
    _, agent = start_sac(1, curiosity="none")
    assert sac.update(agent, sac.sample_batch(agent), 0)["curiosity/eta"] == 0


@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-1, 1))
def test_the_kl_is_finite_and_right_at_any_scale(q_exponent, p_exponent, shift):
    q_std, p_std, zeros = 10**q_exponent, 10**p_exponent, torch.zeros(1, 4)
    kl = sac.compute_kl(
        sac.Gaussian(zeros + shift, zeros + q_std), sac.Gaussian(zeros, zeros + p_std)
    )
    expected = math.log(p_std / q_std) + (q_std**2 + shift**2) / (2 * p_std**2) - 0.5
    assert kl.item() == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_log_probability_is_that_of_a_squashed_gaussian():
    torch.manual_seed(0)
    actor, hidden = sac.Actor(3, 32).double(), torch.randn(50, 32).double()
    action, log_prob = actor(hidden)
    gaussian = Normal(actor.mean(actor.h_in(hidden)), actor.std(actor.h_in(hidden)))
    expected = TransformedDistribution(gaussian, TanhTransform()).log_prob(action).mean(-1)
    assert_close(log_prob, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mean, raw_std", [(50, 0), (-50, 0), (0, -200)])
def test_an_extreme_policy_stays_finite_and_within_asymmetric_bounds(mean, raw_std):
    env, agent = start_sac(0, env_id=("Counting-v0",))
    nn.init.constant_(agent.actor.mean.bias, mean)
    nn.init.constant_(agent.actor.std[0].bias, raw_std)
    episode, _ = sac.collect_episode(env, agent)  # the environment checks the bounds
    assert_close(episode.obs[1:, 2], 3.5 + 1.5 * episode.action[:-1, 0])
    sac.update(agent, make_batch([episode]), 0)
    assert all(parameter.grad.isfinite().all() for parameter in agent.actor.parameters())


@pytest.mark.parametrize("env_id", ["DuckMaze/T-v0", "Counting-v0"])
def test_a_batch_of_one_transition_trains(env_id):
    _, agent = start_sac(1, env_id=(env_id,), max_episode_steps=1, batch_size=1)
    assert all(map(math.isfinite, sac.update(agent, sac.sample_batch(agent), 0).values()))


def test_long_and_short_episodes_are_drawn_equally_often():
    _, agent = start_sac(0, env_id=("Counting-v0",), batch_size=1000, buffer_size=1000)
    for length in [2, 4] * 500:
        reward = torch.full((length,), float(length))
        agent.replay.append(sac.Episode(torch.zeros(length, 3), reward, reward, reward))
    batch = sac.sample_batch(agent)
    draw_counts = batch.weight * (batch.time == 0)
    assert draw_counts.sum() == 1000
    assert draw_counts[batch.reward == 4].sum() == pytest.approx(500, abs=50)


def test_training_logs_every_episode_of_every_stage(tmp_path):
    flags = {"env_id": ("Counting-v0", "Endless-v0"), "total_episodes": (2, 1)}
    flags |= {"max_episode_steps": 5, "curiosity": "none", "updates_per_episode": 2}
    agent = sac.train(sac.Args(run_dir=str(tmp_path), **flags))
    log = read_scalars(tmp_path)
    assert log["charts/episodic_return"] == [(3, 3), (6, 3), (11, 5)]
    assert log["charts/episodic_length"] == log["charts/episodic_return"]
    assert log["charts/stage"] == [(3, 0), (6, 0), (11, 1)]
    assert [len(episode.obs) for episode in agent.replay] == [4, 4, 6]
    steps = {name: next(iter(x.state.values()))["step"] for name, x in agent.optimizers.items()}
    assert steps == {"model": 6, "critics": 6, "alpha": 6, "actor": 3}
    for tag in "bonus", "eta", "kl", "prediction_error", "clamped_share":
        assert log[f"curiosity/{tag}"][0][0] == 3


@given(st.sampled_from([(2, 1), (2, 2), (4, 1), (4, 2)]), st.integers(1, 5), st.integers(0, 99))
def test_matmul_conv_equals_upsampling_and_a_convolution(shape, image_count, seed):
    torch.manual_seed(seed)
    side, upsample = shape
    conv = sac.MatmulConv2d(3, 5, side, upsample)
    images = torch.randn(image_count, 3, side, side, requires_grad=True)
    upsampled = F.interpolate(images, scale_factor=upsample, mode="bilinear", align_corners=True)
    results = [
        (output, torch.autograd.grad(output.sin().sum(), [images, *conv.parameters()]))
        for output in (conv(images), nn.Conv2d.forward(conv, upsampled))
    ]
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_draw_count_of_two_equals_a_repeated_episode(fixed_noise):
    _, agent = start_sac(2)
    first, second = agent.replay
    batches = sac.Batch([first, second], [2, 1]), make_batch([first, first, second])
    results = [sac.compute_losses(agent, batch) for batch in batches]
    assert_close(*results)
    assert_close(*[compute_gradients(sum(losses.values()), agent) for losses, _ in results])


def test_compile_changes_no_result(fixed_noise):
    _, plain = start_sac(3)
    _, compiled = start_sac(0, compile=True)
    results = []
    for agent in plain, compiled:
        loss = sum(sac.compute_losses(agent, make_batch(plain.replay))[0].values())
        results.append((loss, compute_gradients(loss, agent)))
    assert_close(*results, atol=1e-4, rtol=1e-4)
