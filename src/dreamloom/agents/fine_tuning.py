"""The spec of a run that starts from trained weights, under which every number means what it meant to them."""

import dataclasses
from pathlib import Path

import numpy as np

from dreamloom.config.schema import Config, navigates
from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.conversion import aligned
from dreamloom.envs.spaces import Spaces
from dreamloom.training.checkpoints import is_checkpoint, newest_state

STORED = "The stored run"


def spec_to_train(config: Config, run: Path, found: Spaces | Spec) -> Spec:
    """Return the spec for an environment's spaces or for recordings, matched to the stored run or to its `ckpt`.

    In navigation, an unset `waypoint_spacing` becomes that of the weights.
    """
    own, resumed = found if isinstance(found, Spec) else found.spec, (run / "episodes" / "store.json").exists()
    if resumed and isinstance(found, Spec):  # These are the run's own episodes, which were converted when copied.
        return found
    whose, trained = (STORED, EpisodeStore(run / "episodes").spec) if resumed else _loaded_spec(config, run)
    if trained is None:
        return own
    if navigates(config) and whose != "stage_1.ckpt":
        _keep_navigation_scale(config, trained, whose)
    if navigates(config) or whose == "stage_1.ckpt":  # No loaded weights read the stored actions.
        spaces = {key: value for key, value in trained.spaces.items() if not key.startswith("action")}
        spaces |= {key: value for key, value in own.spaces.items() if key.startswith("action")}
        trained = dataclasses.replace(trained, action=own.action, spaces=spaces)
    if isinstance(found, Spaces):
        found.adopt(trained, whose)
    try:
        spec = found.spec if isinstance(found, Spaces) else aligned(found, trained)
    except UserError as error:
        raise UserError(f"The recordings do not fit {whose}: {error}. Make them match, or drop the key.") from None
    if spec.action.width < own.action.width:
        raise UserError(f"The action is {own.action.describe()}, and {whose} knows only {spec.action.describe()}.")
    if whose == STORED and spec.action.limits != trained.action.limits:
        raise UserError(
            "The bounds of the environment's actions have changed since the run began. Restore them, or train into "
            f"a new --out with the run's weights, such as stage_2.ckpt={run} policy.ckpt={run}."
        )
    return spec


def _loaded_spec(config: Config, run: Path) -> tuple[str, Spec | None]:
    """Return the name and the spec of the weights to start from. A plain state dict and an image run have none."""
    if "spec" in (state := newest_state(run) or {}):
        return STORED, Spec.from_json(state["spec"])
    specs: dict[str, Spec] = {}
    for section in ("stage_2", "policy", "stage_1"):
        path = Path(ckpt).expanduser() if (ckpt := getattr(config, section).ckpt) else None
        if path and (path.is_dir() or is_checkpoint(path)) and "spec" in (state := newest_state(path) or {}):
            specs[f"{section}.ckpt"] = Spec.from_json(state["spec"])
    whose, first = next(iter(specs.items()), ("", None))
    for key, spec in specs.items():
        if first and (cause := (spec.observation_difference if key == "stage_1.ckpt" else spec.difference)(first)):
            raise UserError(f"{key} does not fit {whose}: {cause}. Take both from one run.")
    return whose, first


def _keep_navigation_scale(config: Config, trained: Spec, whose: str) -> None:
    params, high = config.dataset.params, np.ravel(trained.spaces["action"].get("high", ())).astype(float)
    if trained.spaces.get("action_names") != ["dx", "dy", "dyaw", "steps"] or high[3] != params.len_traj_pred:
        raise UserError(f"{whose} is not a navigation run with dataset.params.len_traj_pred={params.len_traj_pred}.")
    params.waypoint_spacing = params.waypoint_spacing or float(high[0] / high[3])
