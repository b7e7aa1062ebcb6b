"""Train Stable-Baselines3 PPO only inside a learned CartPole, then score it in the real one."""

import sys

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import dreamloom


def ppo_score(run: dreamloom.Run, steps: int = 50_000, episodes: int = 32) -> float:
    learned = make_vec_env(run.make_env, n_envs=4)
    agent = PPO("MlpPolicy", learned, n_steps=512, seed=run.config.training.global_seed, device="cpu").learn(steps)
    return evaluate_policy(agent, Monitor(gym.make("CartPole-v1")), n_eval_episodes=episodes)[0]


if __name__ == "__main__":
    # Load the CartPole run given on the command line, or train one.
    run = dreamloom.load(sys.argv[1]) if sys.argv[1:] else dreamloom.train("control", ["env.id=CartPole-v1"])
    print(f"PPO scores {ppo_score(run):.0f} in the real CartPole")
