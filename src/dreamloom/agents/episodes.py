"""An episode store as a list of episodes in the environment's own units, to read and to append to from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.data.recorder import CHUNK_ROWS
from dreamloom.data.store import EpisodeStore, is_store, observation_name
from dreamloom.envs import layout
from dreamloom.envs.observations import ObservationReader
from dreamloom.envs.spaces import Spaces
from dreamloom.training.folders import STORE, is_run, writing


class Episode(NamedTuple):
    """T steps. Observations and actions are nested as their spaces are, with time as each array's first axis."""

    observations: Any  # [T + 1, ...]
    actions: Any  # [T, ...]
    rewards: np.ndarray | None  # [T]
    terminated: bool  # false if the episode was cut off
    text: str


class Episodes(Sequence[Episode]):
    """The store at `path`, or a run's training episodes. A new store needs both spaces. Episodes are read on access."""

    def __init__(
        self, path: str | Path, observation_space: gym.Space | None = None, action_space: gym.Space | None = None
    ) -> None:
        self.path = Path(path).expanduser()
        if observation_space is None and action_space is None:
            self.path = self.path / "episodes" if is_run(self.path) else self.path
            if not is_store(self.path):
                advice = "Give both spaces to create one, or convert recordings with 'dreamloom data import'"
                raise UserError(f"{self.path} is not an episode store. {advice}.")
        elif isinstance(observation_space, gym.Space) and isinstance(action_space, gym.Space):
            spec = Spaces(observation_space, action_space).spec
            with writing(self.path, STORE, "path"):
                EpisodeStore.create(self.path, spec, EpisodeStore(self.path).origin if is_store(self.path) else None)
        else:
            raise UserError("Give observation_space and action_space together, as spaces of gymnasium.spaces.")
        self._store = EpisodeStore(self.path)
        self._spaces = Spaces.from_spec(self._store.spec)
        self.observation_space, self.action_space = self._spaces.observation_space, self._spaces.action_space

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(numbers := range(len(self))[index], range):
            return [self[number] for number in numbers]
        store, spaces = self._store, self._spaces
        arrays, metadata = store.episode(numbers), store.metadata(numbers)
        fields = {key: arrays[observation_name(key)] for key in store.field_shapes(numbers)}
        is_whole = store.field_shapes(numbers) == {key: each.shape for key, each in store.spec.observations.items()}
        observations = spaces.decode(fields) if is_whole else fields.get("observation", fields)
        actions = spaces.decode_action(arrays["action"])[1:]
        actions = layout.stack(self.action_space, actions) if actions.dtype == object else actions
        rewards = arrays["reward"][1:] if metadata.get("rewarded", True) else None
        return Episode(observations, actions, rewards, store.end(numbers) == "terminated", metadata.get("text", ""))

    def append(
        self, observations: Any, actions: Any, rewards: Any = None, terminated: bool = False, text: str = ""
    ) -> None:
        """Write an episode to disk, given as in `Episode` or as lists of single observations and actions."""
        spaces, reader = self._spaces, ObservationReader(self._spaces)
        if isinstance(observations, list) and observations:
            each = [reader.fields(one) for one in observations]
            fields = {key: np.concatenate([one[key] for one in each]) for key in each[0]}
        else:
            fields = {key: value.numpy() for key, value in reader.fields(observations, 1).items()}
        steps = len(next(iter(fields.values()))) - 1
        try:
            batch = layout.stack(self.action_space, actions) if isinstance(actions, list) else actions
            encoded = spaces.encode_actions(batch, (steps,), clip=False)
            paid = np.zeros(steps) if rewards is None else layout.as_array(rewards).astype(float).reshape(steps)
        except (TypeError, ValueError, UserError) as error:
            wanted = f"{steps} actions from {self.action_space}, and as many rewards"
            raise UserError(f"{steps + 1} observations need {wanted}: {error}") from None
        if not (steps and np.isfinite(paid).all() and isinstance(text, str)):
            raise UserError("An episode needs at least one step, finite rewards, and a str as its text.")
        arrays = {observation_name(key): values for key, values in fields.items()}
        arrays |= {"action": np.pad(encoded, ((1, 0), (0, 0))), "reward": np.pad(paid, (1, 0)).astype(np.float32)}
        with writing(self.path, STORE, "path"):
            self._write(arrays, bool(terminated), {"rewarded": rewards is not None, "text": text})

    def _write(self, arrays: dict[str, np.ndarray], terminated: bool, metadata: dict[str, Any]) -> None:
        store, episode, rows = self._store, None, len(arrays["reward"])
        store.log.read_index()  # Another writer may have appended since.
        store.undo_rewind()
        store.log.require_undamaged()
        for start in range(0, rows, CHUNK_ROWS):
            chunk = {name: values[start : start + CHUNK_ROWS] for name, values in arrays.items()}
            end: Any = None if start + CHUNK_ROWS < rows else "terminated" if terminated else "truncated"
            episode = store.append(chunk, episode, end, "python", None if start else metadata)
        store.sync()
