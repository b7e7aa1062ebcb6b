"""The outputs of stored data on fixed inputs, which every later version must reproduce."""

import gymnasium as gym
import numpy as np
import torch
import typer.main

import dreamloom
from dreamloom.agents.controller import as_batch
from dreamloom.cli.main import app
from dreamloom.config.layers import flatten
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.images.sets import ImageSample


def commands(group=None, words=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]


def summary(values):
    """Two sums that move with any value, and with the order."""
    flat = np.asarray(values, np.float64).ravel()
    return [flat.size, flat.mean(), (flat * np.linspace(0, 1, flat.size)).mean()] if flat.size else [0]


@torch.no_grad()
def behaviour(path):
    """Numbers that depend on all that is stored, and on no random generator."""
    if (path / "store.json").exists():
        store = EpisodeStore(path)
        episodes = {str(number): store.episode(number) for number in range(len(store))}
        return {name: summary(values) for name, values in flatten(episodes)}
    run = dreamloom.load(path, trust_code=True)
    if run.config.recipe == "memory":
        run = dreamloom.load(path, {"dataset.data_dir": "questions.jsonl"}, trust_code=True)  # Exports leave it out.
        return {"loss": [run.evaluate()["loss"]]}
    if run.config.recipe == "generate":
        models = run.sampling_models()
        noise = torch.arange(np.prod(run.autoencoder.latent_shape)).sin().view(1, *run.autoencoder.latent_shape)
        latents = run.world_model.sample(noise, models.condition([ImageSample(None, "red", None)]), run.config.guidance)
        return {
            "latents": summary(latents),
            "picture": summary(models.view.decode(latents)),
            "encoded": summary(models.view.encode(models.view.decode(noise))),
        }
    model, simulator, action = run.agent.world_model, run.simulator, run.ctx.spec.action.width
    window = simulator.initial_states.batch(torch.zeros(1).long(), model.info.context, action)
    ones = window._replace(actions=torch.ones_like(window.actions), mask=torch.ones_like(window.mask))
    # A model with a key-value cache computes that from the stored window, and reads the actions again.
    state = model.start(window) | {"actions": ones.actions} if model.info.reads_scene else model.start(ones)
    prediction, state = model.imagine(state, torch.ones(1, action), noise=wave(1, *model.info.noise_shape))
    latent = model.decode(state)["@latent"]
    found = {"starts": simulator.initial_states.latents, "latent": latent, "reward": prediction.reward}
    found |= run.autoencoder.decode(latent)
    if run.policy:
        state = model.observe(model.initial_state(1, {}), {"@latent": latent}, torch.zeros(1, action))
        hidden = run.policy({"@latent": model.features(state)}, run.policy.initial_state(1))[0]
        actor = run.policy.actor(hidden) if hasattr(run.policy, "actor") else hidden
        found |= {"value": run.policy.value(hidden), "actor": actor}
    return {name: summary(values) for name, values in found.items()}


def wave(*shape, phase=0):
    """A fixed tensor with values between −1 and 1."""
    return (torch.arange(int(np.prod(shape))) + phase).sin().view(shape)


def fixed_observation(space, t):
    """An observation of this Gymnasium space. A picture is a square that moves to the right with `t`."""
    if isinstance(space, gym.spaces.Dict):
        return {key: fixed_observation(each, t) for key, each in space.items()}
    if len(space.shape) == 3:
        picture = np.zeros(space.shape, space.dtype)
        picture[4:7, 2 + 2 * t : 5 + 2 * t] = 255
        return picture
    return np.clip(wave(*space.shape, phase=t).numpy(), space.low, space.high).astype(space.dtype)


def agent_outputs(run):
    """Observe three fixed frames, imagine two steps with fixed noise, and decode. The policy acts at each frame."""
    model, space = run.agent.world_model, run.make_env().observation_space
    frames, found = [fixed_observation(space, t) for t in range(3)], {}
    first, *later = (as_batch(frame, run.ctx.spaces, "cpu") for frame in frames)
    state, action = run.agent.model_state_at(first), torch.eye(run.ctx.spec.action.width)[-1:]
    for observation in later:
        state = model.observe(state, observation | whole_latent(run, observation), action)
    found["observed"] = model.features(state)
    for step in range(2):
        noise = wave(1, *model.info.noise_shape, phase=step) if model.info.noise_shape else None
        prediction, state = model.imagine(state, action, noise=noise)
    found |= {"latent": prediction.latent, "reward": prediction.reward, "termination": prediction.termination}
    found |= {f"decoded/{key}": value for key, value in run.agent.render(state).items()}
    if run.policy:
        found["actions"] = list(map(run.make_policy(deterministic=True), frames))
        policy = run.agent.policy
        hidden = policy({"@latent": prediction.latent}, policy.initial_state(1))[0]
        found |= {"hidden": hidden, "value": policy.value(hidden)}
        found |= {"actor": policy.actor(hidden)} if hasattr(policy, "actor") else {}
    return found


def whole_latent(run, observation):
    return {} if run.agent.autoencoder is None else {"@latent": run.autoencoder.encode(observation)}


@torch.no_grad()
def default_behaviour(path):
    """As `behaviour`, for the runs and exports in `v1-defaults.zip`."""
    run = dreamloom.load(path, trust_code=True)
    if run.config.recipe not in ("memory", "generate"):
        return {name: summary(values) for name, values in agent_outputs(run).items()}
    found = behaviour(path)
    if run.config.distill.steps:
        models = run.sampling_models()
        assert models.student.imitates(run.config)
        condition = models.condition([ImageSample(None, "red", None)])
        found["student"] = summary(models.student.sample(wave(1, *run.autoencoder.latent_shape), condition))
    return found
