"""The command `data label`, which copies recordings into a store with inferred actions or rewards."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Discrete

from dreamloom.agents.offline import as_store, open_dataset
from dreamloom.cli.datasets import SETTABLE, check_apart, reader_config
from dreamloom.config.layers import Overrides
from dreamloom.config.schema import Config
from dreamloom.config.updates import update_config
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics, without_padding
from dreamloom.core.seeds import seeded
from dreamloom.core.spec import Field, Spec
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.envs import layout
from dreamloom.models.latent_actions import LatentActionModel
from dreamloom.nn.pretrained.features import Features
from dreamloom.nn.pretrained.vision import as_floats
from dreamloom.report.formatting import percent
from dreamloom.report.progress import Pace, Progress, showing
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.folders import NEW, writing
from dreamloom.training.learner import Objective
from dreamloom.training.logs import MetricsLog
from dreamloom.training.loop import Loop

BATCH = 32
TRAINING_KEYS = ("training.epochs", "training.global_seed", "training.device", "agent.world_model_updates")


def label_dataset(path: Path, out: Path, overrides: Overrides, actions: int, goal: Path | None) -> str:
    """Write the labelled store, which appears only once it is whole, and return a summary."""
    defaults = {"recipe": "video", "agent": {"world_model_updates": 60}}
    config = reader_config(path, overrides, defaults, (*SETTABLE, *TRAINING_KEYS, "features.*"))
    check_apart(path, out)
    with showing() as progress, writing(out, NEW) as folder, seeded(config.training.global_seed):
        source = open_dataset(config, progress)
        unlabelled = sum(not each.get("actions", True) for each in source.all_metadata())
        if not source.spec.cameras:
            raise UserError(f"{path} has no camera, and labels are inferred from frames.")
        if not (unlabelled or goal):
            raise UserError(f"Every episode of {path} has actions already. To add rewards, give --goal.")
        pictures = {key: _read_goal(goal, source.spec.observations[key]) for key in source.spec.cameras if goal}
        with tempfile.TemporaryDirectory(dir=folder) as name:
            store = as_store(source, Path(name) / "import", progress)
            replay = ReplayBuffer(store, choose_device(config.training.device), cached=False)
            camera, spec, columns, notes = _shared_camera(store), store.spec, {}, []
            if unlabelled:
                latent = infer_actions(replay, camera, actions, config, Path(name), progress)
                spec, columns["action"] = _as_actions(replay, latent, actions)
                shares = ", ".join(percent(each, 2) for each in np.bincount(latent, minlength=actions) / len(latent))
                notes.append(f"{unlabelled:,} episode(s) got inferred actions, with shares of {shares}.")
            if goal:
                columns["reward"] = _goal_rewards(replay, camera, pictures[camera], config, progress)
                notes.append(f"Each reward is minus the frame's perceptual distance to {goal}.")
            _write(replay, spec, columns, folder)
    return " ".join([f"{out} holds {len(store):,} episode(s), model-labelled from the camera '{camera}'.", *notes])


def infer_actions(
    replay: ReplayBuffer, camera: str, count: int, config: Config, scratch: Path, progress: Progress
) -> np.ndarray:
    """Train a latent action model, and return the action of each of `replay.transition_rows`."""

    def pairs(rows: np.ndarray) -> torch.Tensor:
        return without_padding(replay.observations(replay.rows(rows, 2)[0]), camera)

    def loss(frames: torch.Tensor) -> tuple[torch.Tensor, Metrics]:
        return model.loss(frames, min(2 - 2 * learner.updates / updates, 1)), {}

    model, pool = LatentActionModel(replay.spec.observations[camera].shape, count), _training_rows(replay)
    epoch, pace = config.agent.world_model_updates, Pace(progress, "learning actions")
    objective = Objective("action model", model, lambda _: pairs(pool[torch.randint(len(pool), (BATCH,))]), loss, epoch)
    loop = Loop(config.training, MetricsLog(scratch, writes=False), Checkpoints(scratch))
    learner = loop.add(objective, update_config(config, "stage_2"))
    for update in range(updates := epoch * config.training.epochs):
        learner.update()
        pace(update, updates)
    with torch.no_grad():
        batches = _batches(replay, Pace(progress, "labelling steps"))
        return torch.cat([model.errors(pairs(rows)).argmin(1) for rows in batches]).numpy(force=True)


def relabelled(latent: np.ndarray, examples: np.ndarray, features: torch.Tensor, action: Field) -> np.ndarray:
    """Give each step the commonest, or the mean, true action of the `examples` that have its latent action.

    `features` are the true actions of the steps `examples`. A latent action with no example gets that of them all.
    """
    means = [
        features[own].mean(0) if (own := latent[examples] == each).any() else features.mean(0)
        for each in range(latent.max() + 1)
    ]
    table = torch.stack(means)
    return (action.argmax(table) if action.classes else table).numpy(force=True)[latent]


def _as_actions(replay: ReplayBuffer, latent: np.ndarray, count: int) -> tuple[Spec, np.ndarray]:
    """Return the spec and each step's action: in the terms of the fully labelled episodes, or else the latent one."""
    spec, rows = replay.spec, replay.transition_rows
    if not spec.action.width:
        names = {"action": layout.describe(Discrete(count)), "action_names": ["latent action"]}
        labelled = dataclasses.replace(spec, action=Field("discrete", (1,), (count,)), spaces=spec.spaces | names)
        return labelled, latent[:, None]
    whole = np.array([replay.known_actions(number).all() for number in range(len(replay.store))])
    if not len(examples := np.flatnonzero(whole[replay.episodes[rows]])):
        raise UserError("The episodes have different kinds of action. Label each data set on its own.")
    features = replay.actions_between(replay.rows(rows[examples], 2)[0])[:, 0]
    return spec, relabelled(latent, examples, features, spec.action)


def _read_goal(path: Path, field: Field) -> torch.Tensor:
    try:
        return torch.tensor(decode_picture(path.expanduser().read_bytes(), field.shape[:2]))[None]
    except (CorruptError, OSError) as error:
        raise UserError(f"The goal {path} cannot be read as a picture: {error}.") from None


@torch.no_grad()
def _goal_rewards(
    replay: ReplayBuffer, camera: str, goal: torch.Tensor, config: Config, progress: Progress
) -> np.ndarray:
    distance, target, rewards = Features(config, None).perceptual, as_floats(goal.to(replay.device)), []
    for rows in _batches(replay, Pace(progress, "comparing frames with the goal")):
        frames = as_floats(without_padding(replay.observations(rows), camera))
        rewards.append(-distance(frames.expand(-1, 3, -1, -1), target.expand(len(rows), -1, -1, -1)))
    return torch.cat(rewards).float().numpy(force=True)


def _training_rows(replay: ReplayBuffer) -> np.ndarray:
    """Return the transitions of the episodes that are not held out, or all if every episode is."""
    heldout = np.array([bool(each.get("heldout")) for each in replay.store.all_metadata()])
    return replay.transition_rows[~heldout[replay.episodes[replay.transition_rows]] | heldout.all()]


def _batches(replay: ReplayBuffer, pace: Pace) -> Iterator[np.ndarray]:
    rows = replay.transition_rows
    for start in range(0, len(rows), BATCH):
        pace(start, len(rows))
        yield rows[start : start + BATCH]


def _shared_camera(store: EpisodeStore) -> str:
    shapes = [store.field_shapes(number) for number in range(len(store))]
    for key in store.spec.cameras:
        if all(key in each for each in shapes):
            return key
    raise UserError("No camera is in every episode. Give cameras one name, or label each data set on its own.")


def _write(replay: ReplayBuffer, spec: Spec, columns: dict[str, np.ndarray], path: Path) -> None:
    """Copy the episodes with new `columns`, which have a value for each transition. Recorded actions are kept."""
    source, store, done = replay.store, EpisodeStore.create(path, spec, replay.store.origin), 0
    order = np.argsort(replay.episodes[replay.transition_rows], kind="stable")
    for number in range(len(source)):
        metadata, steps, copied = dict(source.metadata(number)), order[done : done + source.length(number)], None
        own = {
            name: values[steps]
            for name, values in columns.items()
            if name == "reward" or not metadata.get("actions", True)
        }
        own = {name: np.insert(values, 0, 0, axis=0) for name, values in own.items()}
        metadata |= {"actions": [[0, spec.action.shape[0]]]} if "action" in own else {}
        metadata |= {"rewarded": True} if "reward" in own else {}
        metadata |= {"model_labelled": sorted({*own, *metadata.get("model_labelled", ())})} if own else {}
        done, row = done + len(steps), 0
        for arrays, end in source.pieces(number):
            first, row = row, row + len(arrays["action"])
            arrays |= {name: values[first:row] for name, values in own.items()}
            copied = store.append(arrays, copied, end, "import", None if first else metadata)
    store.sync()
