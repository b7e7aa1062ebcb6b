"""Names for the entries of observations and actions, which Gymnasium's spaces do not carry."""

import re

from dreamloom.core.spec import Spec

# By the id without its version, in the order that each environment's documentation gives.
OBSERVATIONS = {
    "Acrobot": ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "angular velocity 1", "angular velocity 2"),
    "CartPole": ("cart position", "cart velocity", "pole angle", "pole angular velocity"),
    "LunarLander": ("x", "y", "x velocity", "y velocity", "angle", "angular velocity", "leg 1 down", "leg 2 down"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "Pendulum": ("cos θ", "sin θ", "angular velocity"),
    "dreamloom/Recall": ("cue", "time", "question"),
}
ACTIONS = {
    "Acrobot": ("torque −1", "no torque", "torque +1"),
    "CartPole": ("push left", "push right"),
    "FrozenLake": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("accelerate left", "coast", "accelerate right"),
    "MountainCarContinuous": ("force",),
    "Pendulum": ("torque",),
    "dreamloom/Recall": ("answer −1", "answer +1"),
}


def entry_names(spec: Spec, env_id: str) -> dict[str, list[str]]:
    """Return a name for each entry of each field that is not an image: a known one, or else its key and index."""
    known = OBSERVATIONS.get(_family(env_id), ())
    names = {}
    for key, field in spec.observations.items():
        size = field.shape[0]
        if key == "observation" and field.shape == (len(known),):
            names[key] = list(known)
        elif field.kind != "image":
            names[key] = [key] if size == 1 else [f"{key}[{index}]" for index in range(size)]
    return names


def action_names(env_id: str, count: int) -> list[str] | None:
    """Return the names of a known environment's discrete actions, or of the entries of its continuous action."""
    known = ACTIONS.get(_family(env_id), ())
    return list(known) if len(known) == count else None


def _family(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)
