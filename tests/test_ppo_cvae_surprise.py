"""The PPO script's method: the surprise, the bonus update and PPO."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import read_scalars, record_calls, start_ppo
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import ppo_cvae_surprise as ppo


def collect_first_rollout(**flags):
    envs, agent = start_ppo(**flags)
    rollout = ppo.collect_rollout(envs, agent, agent.args.num_steps)
    ppo.update_normalizers(agent, rollout)
    return agent, rollout


def make_stub_cvae(context, next_phi, mean, std, decode, **flags):
    """Returns a call of the real CVAESurprise.forward, with fixed features and networks."""
    cvae = start_ppo(**flags)[1].bonus
    cvae.feature_size = next_phi.shape[1]
    cvae.compute_features = lambda _: (context, next_phi, torch.zeros(len(context)), {})
    cvae.posterior.forward = lambda _: torch.cat([mean, std.expm1().log()], -1)
    cvae.decoder.forward = decode
    return cvae(None)


def estimate_linear_surprise(metric, sample_count, gain, std):
    """For φ' = 0.8 z + context + N(0, I): the estimate, the true surprise, and KL[q || truth]."""
    context, next_phi = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    posterior = Normal(gain * (next_phi - context), std)
    flags = {"kl_weight": 1, "mse_weight": 0.5, "surprise": metric, "num_samples": sample_count}
    output = make_stub_cvae(
        context,
        next_phi,
        posterior.mean,
        posterior.stddev,
        lambda inputs: 0.8 * inputs[..., :3] + inputs[..., 3:],
        **flags,
    )
    marginal = MultivariateNormal(context, 1.64 * torch.eye(3))
    surprise = -marginal.log_prob(next_phi) - 1.5 * math.log(2 * math.pi)
    true_posterior = Normal(0.8 / 1.64 * (next_phi - context), 1.64**-0.5)
    return 3 * output.bonus, surprise, kl_divergence(posterior, true_posterior).sum(-1)


@pytest.mark.parametrize("metric", ["elbo", "importance"])
def test_one_sample_of_the_true_posterior_gives_the_true_surprise(metric):
    estimate, surprise, _ = estimate_linear_surprise(metric, 1, 0.8 / 1.64, 1.64**-0.5)
    assert_close(estimate, surprise, atol=1e-4, rtol=0)


def test_with_a_poor_posterior_eq_7_converges_and_eq_9_exceeds_it_by_the_kl():
    estimates = {}
    for metric in "importance", "elbo", "kl", "reconstruction":
        estimates[metric], surprise, gap = estimate_linear_surprise(metric, 30_000, 0.1, 1.0)
    assert gap.min() > 0.2
    assert_close(estimates["importance"], surprise, atol=0.05, rtol=0)
    assert_close(estimates["elbo"], surprise + gap, atol=0.05, rtol=0)
    assert_close(estimates["kl"] + estimates["reconstruction"], surprise + gap, atol=0.05, rtol=0)


@given(st.floats(0.001, 1), st.floats(0.01, 1))
def test_the_bonus_is_the_negative_elbo_of_the_model_that_eq_4_trains(kl_weight, mse_weight):
    phi, next_phi = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
    prior = torch.zeros(5, 4), torch.ones(5, 4)
    flags = {"kl_weight": kl_weight, "mse_weight": mse_weight}
    output = make_stub_cvae(phi, next_phi, *prior, lambda inputs: inputs[..., 4:], **flags)
    decoder = Normal(phi, (kl_weight / (2 * mse_weight)) ** 0.5)
    expected = (decoder.log_prob(phi) - decoder.log_prob(next_phi)).mean(-1)
    assert_close(output.bonus, expected, atol=1e-4, rtol=1e-4)
    assert_close(output.loss, kl_weight * 16 * output.bonus, atol=1e-4, rtol=1e-3)


@given(st.floats(-4, 1.5), st.floats(-10, 10))
def test_the_kl_is_finite_and_right_at_any_scale(exponent, mean):
    std, phi = 10.0**exponent, torch.zeros(2, 4)
    output = make_stub_cvae(phi, phi, phi + mean, phi + std, lambda x: x[..., 4:], surprise="kl")
    expected = 0.5 * (mean**2 + std**2 - 1) - math.log(std + 1e-6)
    assert output.bonus.tolist() == pytest.approx([expected] * 2, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("env_id, step_count", [("Counting-v0", 67), ("ALE/Breakout-v5", 9)])
def test_each_step_is_scored_on_its_own_two_observations(env_id, step_count):
    envs, agent = start_ppo(env_id=env_id, num_steps=step_count, max_episode_steps=3)
    expected, step = [], envs.step

    def step_and_record(action):
        obs = envs.obs.clone()
        outputs = step(action)
        valid = torch.tensor(outputs[2])
        expected.append((obs[valid], torch.tensor(action)[valid], envs.obs[valid].clone()))
        return outputs

    envs.step = step_and_record
    rollout = ppo.collect_rollout(envs, agent, step_count)
    calls = record_calls(agent.bonus, "forward")
    ppo.update_bonus(agent, rollout)
    actual = [
        [x[batch.valid.bool()] for x in (batch.obs, batch.action.argmax(-1), batch.next_obs)]
        for (batch,) in calls
    ]
    obs, action, next_obs = map(torch.cat, zip(*actual, strict=True))
    assert_close([obs, action, next_obs], list(map(torch.cat, zip(*expected, strict=True))))
    assert len(obs) == 2 * (step_count - step_count // 4)
    if envs.is_atari:  # the last stack continues the game, where a new game's would start blank
        assert torch.equal(next_obs.view(-1, 4)[:, :-1], obs.view(-1, 4)[:, 1:])


def test_encode_runs_the_encoder_once_on_each_observation():
    batch = ppo.Transitions(torch.arange(7.0), torch.zeros(5, 1, 2), torch.ones(5))
    encoder = nn.Identity()
    calls = record_calls(encoder, "forward")
    phi, next_phi = batch.encode(encoder)
    assert (phi.tolist(), next_phi.tolist()) == ([0, 1, 2, 3, 4], [2, 3, 4, 5, 6])
    assert [len(obs) for (obs,) in calls] == [7]


@pytest.mark.parametrize("curiosity", ["cvae", "icm"])
def test_the_reset_step_affects_no_weight(curiosity, monkeypatch):
    agent, rollout = collect_first_rollout(curiosity=curiosity, num_steps=4, num_minibatches=2)
    monkeypatch.setattr(ppo, "update_normalizers", lambda *_: None)
    assert rollout.valid[:, 0].tolist() == [1, 1, 1, 0]
    results = []
    for duplicate in copy.deepcopy(agent), copy.deepcopy(agent):
        torch.manual_seed(0)
        metrics = ppo.update(duplicate, rollout)
        del metrics["curiosity/feature_std"]
        results.append((metrics, duplicate.state_dict()))
        rollout.obs[4] += 100  # the next episode's first observation
        rollout.value[4] += 100
        rollout.action[3] = 7
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "weight, modules",
    [
        ("kl_weight", {"posterior"}),
        ("mse_weight", {"posterior", "decoder"}),
        ("action_weight", {"encoder", "action_predictor"}),
    ],
)
def test_each_term_of_eq_4_reaches_only_its_modules(weight, modules):
    agent, rollout = collect_first_rollout()
    vars(agent.args).update({"kl_weight": 1e-60, "mse_weight": 0, "action_weight": 0, weight: 1})
    ppo.update_bonus(agent, rollout._replace(valid=torch.ones(8, 2)))
    reached = [name for name, x in agent.named_parameters() if x.grad is not None and x.grad.any()]
    assert {name.split(".")[1] for name in reached} == modules


@pytest.mark.parametrize("step_count", [1, 7, 100, 256])
def test_perception_steps_is_the_number_of_updates(step_count):
    agent, rollout = collect_first_rollout(
        num_steps=128, perception_steps=step_count, curiosity="icm"
    )
    ppo.update_bonus(agent, rollout)
    assert next(iter(agent.optimizers["bonus"].state.values()))["step"] == step_count


def test_ppo_sees_the_inputs_that_it_acted_on():
    envs, agent = start_ppo(learning_rate=0)
    for _ in range(2):
        assert ppo.update(agent, ppo.collect_rollout(envs, agent, 8))["losses/approx_kl"] == 0


@given(st.floats(-4, 6))
def test_normalized_rewards_do_not_depend_on_their_unit(exponent):
    agent, rollout = collect_first_rollout(curiosity="none", gamma=1, gae_lambda=0.5)
    rollout = rollout._replace(reward=10**exponent * rollout.reward)
    assert_close(ppo.scale_reward(agent, rollout), rollout.valid / 1.75)
    smaller = rollout._replace(reward=rollout.reward / 2)
    assert_close(ppo.scale_reward(agent, smaller), rollout.valid / 3.5)


def test_the_bonus_weight_anneals_over_the_run(tmp_path):
    flags = {"num_envs": 2, "num_steps": 4, "total_timesteps": 16, "norm_reward": False}
    flags |= {"curiosity": "constant", "int_coef": 10, "ext_coef": 1}
    ppo.train(ppo.Args(env_id="Counting-v0", run_dir=str(tmp_path), **flags))
    shares = [value for _, value in read_scalars(tmp_path)["curiosity/reward_share"]]
    assert shares == pytest.approx([1 / 2, 1 / 3])


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, (2.5e-4, False, True)),
        ({"env_id": "ALE/Pong-v5"}, (2.5e-4, False, True)),
        ({"env_id": "CartPole-v1"}, (1e-3, True, True)),
        ({"env_id": "CartPole-v1", "learning_rate": 2.5e-4}, (2.5e-4, True, True)),
        ({"env_id": "CartPole-v1", "preset": "paper"}, (2.5e-4, False, False)),
        ({"preset": "paper", "learning_rate": 0.5}, (0.5, False, False)),
    ],
)
def test_defaults_follow_the_environment_and_the_preset_and_flags_override_them(flags, expected):
    args = ppo.Args(**flags)
    assert (args.learning_rate, args.norm_reward, args.norm_bonus) == expected
    assert ppo.parse_args([f"--{key.replace('_', '-')}={flags[key]}" for key in flags]) == args


def test_ppo_trains_only_the_policy():
    agent, rollout = collect_first_rollout()
    ppo.update_policy(agent, rollout, torch.randn(8, 2))
    for name, parameter in agent.named_parameters():
        assert (parameter.grad is not None) == name.startswith("policy")


@pytest.mark.parametrize(
    "bonus, norm_bonus, expected",
    [
        ([5, 6, 7, 99], True, [-1, 0, 1, 0]),
        ([5, 6, 7, 99], False, [5, 6, 7, 0]),
        ([0, 0, 0, 0], True, [0, 0, 0, 0]),
    ],
)
def test_a_learned_bonus_is_standardized_or_raw(bonus, norm_bonus, expected, monkeypatch):
    flags = {"num_envs": 1, "num_steps": 4, "num_minibatches": 1, "int_coef": 1, "ext_coef": 0}
    agent, rollout = collect_first_rollout(norm_bonus=norm_bonus, **flags)
    monkeypatch.setattr(ppo, "update_bonus", lambda *_: (torch.tensor(bonus).float()[:, None], {}))
    calls = record_calls(ppo, "compute_gae", monkeypatch)
    ppo.update(agent, rollout)
    assert calls[-1][1].flatten().tolist() == pytest.approx(expected)


def test_each_optimizer_starts_at_its_own_learning_rate_and_anneals(tmp_path):
    def get_rates(agent):
        return {name: x.param_groups[0]["lr"].item() for name, x in agent.optimizers.items()}

    _, agent = start_ppo(
        anneal_lr=True,
        learning_rate=0.25,
        perception_lr=0.5,
        total_timesteps=32,
        run_dir=str(tmp_path),
    )
    assert get_rates(agent) == {"policy": 0.25, "bonus": 0.5}
    assert get_rates(ppo.train(agent.args)) == {"policy": 0.125, "bonus": 0.25}


@pytest.mark.parametrize("truncate, expected", [("true", [10, 10, 10]), ("false", [2.71, 1.9, 1])])
def test_only_a_truncated_episode_bootstraps_and_gae_stops_at_both(truncate, expected):
    flags = {"gamma": 0.9, "gae_lambda": 1, "env_kwargs": f'{{"truncate": {truncate}}}'}
    agent, rollout = collect_first_rollout(**flags)
    rollout = rollout._replace(value=10.0 * (rollout.obs[..., 0] == 3))  # only the last state's
    advantage = ppo.compute_gae(rollout, rollout.reward, agent.args)
    assert advantage[:, 0].tolist() == pytest.approx([*expected, 0] * 2)


@given(st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_discounted_sum_of_td_errors(gamma, gae_lambda, seed):
    torch.manual_seed(seed)
    reward, value = torch.randn(6, 1), torch.randn(7, 1)
    rollout = ppo.Rollout(None, value, None, None, None, torch.zeros(6, 1), torch.ones(6, 1), {})
    errors = (reward + gamma * value[1:] - value[:-1])[:, 0].tolist()
    expected = [
        sum((gamma * gae_lambda) ** k * error for k, error in enumerate(errors[t:]))
        for t in range(6)
    ]
    advantage = ppo.compute_gae(rollout, reward, ppo.Args(gamma=gamma, gae_lambda=gae_lambda))
    assert advantage[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_clipped_losses_match_a_manual_calculation():
    batch = ppo.Minibatch(
        obs=None,
        action=torch.tensor([[0], [1], [0]]),
        log_prob=torch.full((3,), 0.25).log(),  # every ratio is 2
        value=torch.zeros(3),
        advantage=torch.tensor([2.0, -1, 99]),
        valid=torch.tensor([1.0, 1, 0]),
    )
    loss, _ = ppo.compute_ppo_loss(
        lambda _: (torch.zeros(3, 1, 2), torch.ones(3)), batch, ppo.Args(norm_adv=False)
    )
    policy_loss, value_loss = -(1.1 * 2 - 2) / 2, 0.5 * (1.9**2 + 2**2) / 2
    assert loss.item() == pytest.approx(policy_loss + 0.5 * value_loss - 0.01 * math.log(2))


def test_actions_are_sampled_from_the_policy(register_env):
    envs, agent = start_ppo(env_id=register_env(actions=gym.spaces.Discrete(2)), num_envs=50)
    agent.policy.actor[-1].bias.data = torch.tensor([0.2, 0.8]).log()
    rollout = ppo.collect_rollout(envs, agent, 40)
    assert rollout.action.float().mean() == pytest.approx(0.8, abs=0.03)
    assert_close(rollout.log_prob.exp(), 0.2 + 0.6 * rollout.action[..., 0])


def test_an_extreme_policy_stays_finite():
    agent, rollout = collect_first_rollout()
    agent.policy.actor[-1].bias.data = torch.tensor([50.0] + [-50.0] * 24)
    ppo.update(agent, rollout)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


def test_a_rollout_of_only_reset_steps_stays_finite(tmp_path):
    flags = {"num_envs": 8, "num_steps": 1, "total_timesteps": 32, "max_episode_steps": 1}
    ppo.train(ppo.Args(env_id="Counting-v0", run_dir=str(tmp_path), **flags))
    assert [value for _, value in read_scalars(tmp_path)["losses/entropy"]][1::2] == [0, 0]


@pytest.mark.parametrize(
    "curiosity, ext_coef, expected", [("none", 1, 0), ("constant", 0.099, 0.01), ("icm", 0, 1)]
)
def test_reward_share_is_the_fraction_that_is_intrinsic(curiosity, ext_coef, expected):
    metrics = ppo.update(
        *collect_first_rollout(curiosity=curiosity, ext_coef=ext_coef, norm_reward=False)
    )
    assert metrics["curiosity/reward_share"] == pytest.approx(expected, abs=1e-4)


def test_episodes_that_end_together_are_all_logged(tmp_path):
    flags = {"num_envs": 2, "num_steps": 4, "total_timesteps": 24, "anneal_lr": True}
    ppo.train(ppo.Args(env_id="Counting-v0", run_dir=str(tmp_path), **flags))
    log = read_scalars(tmp_path)
    assert log["charts/episodic_return"] == log["charts/episodic_length"]
    assert log["charts/episodic_return"] == [(step, 3) for step in (5, 6, 13, 14, 21, 22)]
    rates = [value for _, value in log["charts/learning_rate"]]
    assert rates == pytest.approx(1e-3 * np.array([1, 2 / 3, 1 / 3]))


@pytest.mark.parametrize("env_count, step_count", [(1, 128), (8, 128), (64, 16), (256, 16)])
def test_more_environments_shorten_the_rollout(env_count, step_count):
    assert ppo.Args(num_envs=env_count).num_steps == step_count
    assert ppo.Args(num_envs=env_count, num_steps=5).num_steps == 5


@pytest.mark.parametrize("curiosity", ["cvae", "icm"])
def test_graphed_functions_see_one_shape_and_never_read_a_value(curiosity, monkeypatch):
    """Meta tensors have no data, so synchronizing or indexing by a value would raise."""
    calls = record_calls(ppo, "call_graphed", monkeypatch)
    flags = {"env_id": "ALE/Breakout-v5", "max_episode_steps": 3, "curiosity": curiosity}
    agent, rollout = collect_first_rollout(**flags)
    ppo.update(agent, rollout)
    signatures = {(function, *[x.shape for x in inputs]) for function, _, *inputs in calls}
    assert len(signatures) == 3
    agent.to("meta")
    for optimizer in agent.optimizers.values():
        optimizer.step = lambda: None
    for function, _, *inputs in {call[0]: call for call in calls}.values():
        outputs = function(agent, *[tensor.to("meta") for tensor in inputs])
        assert all(output.is_meta for output in torch.utils._pytree.tree_leaves(outputs))


def test_the_losses_and_acting_compile_as_single_graphs():
    agent, rollout = collect_first_rollout()
    minibatch = ppo.Minibatch(rollout.obs[0], rollout.action[0], *torch.ones(4, 2))
    transitions = ppo.Transitions(rollout.obs[:, 0], torch.eye(25)[:8, None], rollout.valid[:, 0])
    for function, *inputs in [
        (ppo.sample_action, agent, rollout.obs[0]),
        (ppo.compute_ppo_loss, agent.policy, minibatch, agent.args),
        (agent.bonus, transitions),
    ]:
        outputs = []
        for variant in function, torch.compile(function, fullgraph=True, backend="eager"):
            torch.manual_seed(0)
            outputs.append(variant(*inputs))
        assert_close(*outputs)


def test_compile_changes_no_result():
    results = []
    for compile in True, False:
        agent, rollout = collect_first_rollout(curiosity="none", compile=compile, num_steps=4)
        results.append(ppo.update(agent, rollout))
    assert results[0] == pytest.approx(results[1], abs=1e-4)


def test_the_atari_torso_is_the_plain_dqn_network():
    agent, rollout = collect_first_rollout(env_id="ALE/Breakout-v5", bfloat16=False)
    encoder, *dense = copy.deepcopy(agent.policy.torso).to(memory_format=torch.contiguous_format)
    frames = rollout.obs[5].view(2, 84, 84, 4).permute(0, 3, 1, 2).contiguous()
    expected = nn.Sequential(encoder.cnns[0], nn.Flatten(), *dense)(frames / 255)
    assert_close(agent.policy.torso(rollout.obs[5]), expected)
    assert dense[0].weight.shape == (512, 3136)


@pytest.mark.parametrize("name", ["policy.torso", "bonus.encoder"])
def test_bfloat16_approximates_the_float32_output_and_gradient(name):
    agent, rollout = collect_first_rollout(env_id="ALE/SpaceInvaders-v5")
    obs, network = rollout.obs.flatten(0, 1), agent.get_submodule(name)
    direction = torch.randn(len(obs), 512)
    results = []
    for network.on_cpu in False, True:  # a CPU without the instructions emulates them
        output = network(obs)
        gradients = torch.autograd.grad((output * direction).sum(), list(network.parameters()))
        results.append((output, torch.cat([gradient.flatten() for gradient in gradients])))
    for exact, approximate, tolerance in zip(*results, (0.02, 0.15), strict=True):
        assert approximate.dtype == torch.float32
        assert 0 < (approximate - exact).norm() / exact.norm() < tolerance


def test_acting_in_bfloat16_uses_the_current_weights():
    envs, agent = start_ppo(env_id="ALE/Breakout-v5", curiosity="none")
    agent.policy.torso.on_cpu = True
    assert ppo.collect_rollout(envs, agent, 2).value.all()
    nn.init.zeros_(agent.policy.torso[1].weight)  # the biases start at zero
    assert not ppo.collect_rollout(envs, agent, 2).value.any()


@pytest.mark.parametrize(
    "has_instructions, flags, expected",
    [
        (True, {}, True),
        (True, {"bfloat16": False}, False),
        (True, {"env_id": "CartPole-v1"}, False),
        (False, {}, False),
    ],
)
def test_bfloat16_needs_atari_and_hardware_support(has_instructions, flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    _, agent = start_ppo(**{"env_id": "ALE/Breakout-v5"} | flags)
    assert agent.policy.torso.on_cpu == agent.bonus.encoder.on_cpu == expected
