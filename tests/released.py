"""What a release promised: its interface, and what its stored data does when opened."""

import inspect
from typing import get_type_hints

import numpy as np
import torch
import typer.main

import dreamloom
import dreamloom.nn
from dreamloom.cli.main import app
from dreamloom.config.catalog import recipes
from dreamloom.config.layers import flatten
from dreamloom.config.schema import BUILT_SECTIONS, Config
from dreamloom.config.typed import dotted_keys
from dreamloom.data.images.sets import Sample
from dreamloom.data.store import EpisodeStore
from dreamloom.runs.registry import builtin


def commands(group=None, words=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]


def interface():
    """One line for each recipe, command, option, config key, target, public name and argument."""
    yield from (f"recipe {name}" for name in recipes())
    for words, command in commands():
        options = [option for each in command.params for option in each.opts + each.secondary_opts if option[0] == "-"]
        yield from (" ".join(["dreamloom", *words, *option]) for option in [[], *([each] for each in options)])
    yield from (f"key {key}" for key in dotted_keys(get_type_hints(Config)))
    for section in BUILT_SECTIONS:
        for name, target in builtin(section).items():
            params = [
                each.name for each in inspect.signature(target).parameters.values() if each.default is not each.empty
            ]
            yield from (f"target {section} {name} {param}".strip() for param in ["", *params])
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (dreamloom, dreamloom.nn)
        for name in module.__all__
    }
    for owner in ("Run", "StaticTask", "DynamicTask"):
        members = {name: value for name, value in vars(getattr(dreamloom, owner)).items() if name[0] != "_"}
        public |= {f"dreamloom.{owner}.{name}": value for name, value in members.items()}
    for name, value in public.items():
        yield name
        if callable(value) and not name.endswith(("Error", "Run", "Task")):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                yield f"{name} {each.name}" + ("" if each.kind is each.KEYWORD_ONLY else f" at {place}")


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
        return {"loss": [run.evaluate()["loss"]]}
    if run.config.recipe == "generate":
        models = run.sampling_models()
        noise = torch.arange(np.prod(run.autoencoder.latent_shape)).sin().view(1, *run.autoencoder.latent_shape)
        latents = run.world_model.sample(noise, models.condition([Sample(None, "red", None)]), run.config.guidance)
        return {
            "latents": summary(latents),
            "picture": summary(models.view.decode(latents)),
            "encoded": summary(models.view.encode(models.view.decode(noise))),
        }
    model, simulator = run.world_model, run.simulator
    window = simulator.initial_states.batch(torch.zeros(1).long(), model.context, simulator.ctx.spec.action.width)
    noise = torch.arange(np.prod(model.noise_shape)).sin().view(1, *model.noise_shape)
    memory = [model.prefill(window)] if hasattr(model, "prefill") else []
    actions = torch.ones(1, model.context, window.actions.shape[2])
    prediction = model.predict(window.latents, actions, *memory, noise=noise)
    found = {"starts": simulator.initial_states.latents, "latent": prediction.latent, "reward": prediction.reward}
    found |= run.autoencoder.decode(prediction.latent)
    if run.policy:
        hidden = run.policy({"@latent": prediction.latent}, run.policy.initial_state(1))[0]
        actor = run.policy.actor(hidden) if hasattr(run.policy, "actor") else hidden
        found |= {"value": run.policy.value(hidden), "actor": actor}
    return {name: summary(values) for name, values in found.items()}
