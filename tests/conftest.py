import time
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_cvae_surprise as ppo
import sac_vrnn_curiosity as sac

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.generate],
)
settings.load_profile("seeded")


class CountingEnv(gym.Env):
    """Rewards each of `length` steps. Observes the step, the episode and the last action."""

    def __init__(self, length=3, truncate=False, reward=1.0, actions=None, observations=None):
        self.length, self.truncate, self.reward = length, truncate, reward
        self.action_space = actions or gym.spaces.Box(np.float32([2, -7]), np.float32([5, -6.9]))
        self.observation_space = observations or gym.spaces.Box(-np.inf, np.inf, (3,))
        self.samples_obs = observations is not None
        self.episode = 0
        self.actions = []
        self.final_info = {}

    def observe(self, last_action):
        if self.samples_obs:
            return self.observation_space.sample()
        return np.float32([self.t, self.episode, last_action])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        self.episode += 1
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.t += 1
        is_last = self.t == self.length
        terminated, truncated = is_last and not self.truncate, is_last and self.truncate
        return self.observe(np.ravel(action)[0]), self.reward, terminated, truncated, {}


gym.register("Counting-v0", CountingEnv, disable_env_checker=True)
gym.register("Endless-v0", CountingEnv, kwargs={"length": -1}, disable_env_checker=True)


@pytest.fixture(autouse=True)
def use_one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def register_env(monkeypatch):
    """Registers Custom-v0 for one test, by default as a CountingEnv, and returns that id."""

    def register(entry_point=CountingEnv, max_episode_steps=None, **kwargs):
        spec = gym.envs.registration.EnvSpec(
            "Custom-v0",
            entry_point,
            max_episode_steps=max_episode_steps,
            disable_env_checker=True,
            kwargs=kwargs,
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def read_scalars(directory):
    """Reads a run as TensorBoard does, except for timings: tag -> [(step, value)]."""
    log = EventAccumulator(str(directory), {"scalars": 0}).Reload()
    scalars = defaultdict(list)
    for tag in set(log.Tags()["scalars"]) - {"charts/SPS"}:
        scalars[tag] = [(event.step, event.value) for event in log.Scalars(tag)]
    return scalars


def wait_for_next_second():
    """TensorBoard orders event files by the second in their names; a real restart takes longer."""
    time.sleep(1 - time.time() % 1)


def record_calls(owner, name, monkeypatch=None):
    """Returns a list that receives the positional arguments of every call of `owner.name`."""
    calls, function = [], getattr(owner, name)

    def record(*inputs, **options):
        calls.append(inputs)
        return function(*inputs, **options)

    (monkeypatch.setattr if monkeypatch else setattr)(owner, name, record)
    return calls


def start_ppo(**flags):
    """Returns reset environments and a new agent."""
    torch.manual_seed(0)
    args = ppo.Args(
        **{"env_id": "Counting-v0", "num_envs": 2, "num_steps": 8, "cuda": False} | flags
    )
    envs = ppo.TrainingEnvs(args, args.num_envs)
    envs.reset([args.seed])
    return envs, ppo.Agent(envs.env, args)


def start_sac(episode_count=4, **flags):
    """Returns an environment and a new agent that has collected `episode_count` episodes."""
    torch.manual_seed(0)
    args = sac.Args(**flags)
    env = sac.make_env(args)
    agent = sac.Agent(env, args)
    for _ in range(episode_count):
        agent.replay.append(sac.collect_episode(env, agent)[0])
        agent.normalizer.update(agent.replay[-1].obs)
    return env, agent


def make_argv(script, iteration_count, run_directory=None, env_id="DuckMaze/T-v0"):
    """Returns the flags of a small run."""
    budget = f"--total-episodes {iteration_count}"
    if hasattr(script, "Rollout"):
        budget = "--num-envs 2 --num-steps 32 --perception-steps 4"
        budget += f" --total-timesteps {64 * iteration_count}"
    argv = ["--env-id", env_id, "--no-cuda", *budget.split()]
    return argv + (["--run-dir", str(run_directory)] if run_directory else [])


def run_script(script, argv):
    return script.train(script.parse_args(argv))


both_scripts = pytest.mark.parametrize("script", [sac, ppo], ids=["sac", "ppo"])
