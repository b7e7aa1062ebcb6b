"""The replay buffer: sequences of consecutive rows from an episode store."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Batch, Observation, State, real_key
from dreamloom.data.collate import collate
from dreamloom.data.ring import RingBuffer
from dreamloom.data.store import EpisodeStore, observation_name

EARLY_STEPS = 25
ENCODE_BATCH = 256


Encoder = Callable[[Observation], Tensor]


class ReplayBuffer:
    """Samples from the rows that the store held at the last `refresh`, with torch's global generator.

    A batch's latents come from `latent_cache`, or else from `encoder`. Without an encoder, batches hold observations,
    which stay on the device if `cached`. `conditions` returns `Batch.scene` for episode numbers.
    """

    def __init__(
        self,
        store: EpisodeStore,
        device: torch.device,
        *,
        encoder: Encoder | None = None,
        latent_cache: Callable[[np.ndarray], Tensor] | None = None,
        conditions: Callable[["ReplayBuffer", np.ndarray], State] | None = None,
        clip_rewards: bool = False,
        recency: float = 0.0,
        early_share: float = 0.0,
        life_ends: bool = False,
        cached: bool = True,
    ) -> None:
        self.store, self.spec, self.device = store, store.spec, device
        self.encoder, self._latent_cache, self._conditions = encoder, latent_cache, conditions
        self._clip_rewards, self._recency, self._early_share = clip_rewards, recency, early_share
        self._actions = np.zeros((0, *store.spec.action.shape), np.int8)
        self._rewards, self._life_ends, self._lost = np.zeros(0, np.float32), life_ends, np.zeros(0, bool)
        ringed = self.spec.observations if cached and encoder is None else ()
        self._chunks, self._rings = -1, {key: RingBuffer(store, key, device) for key in ringed}
        # A tensor that changes in place, since a compiled loss or a CUDA graph would keep a Python number.
        self.largest_reward = torch.zeros((), device=device)
        self.refresh()

    def refresh(self, chunks: int | None = None) -> None:
        """Index the rows that were appended since the last call, or only those in the store's first `chunks`."""
        stored = self.store.chunks
        if chunks not in (None, stored):
            self.store.rewind(chunks or 0)
            self.refresh()
            self.store.rewind(stored)
        elif self._chunks != stored:
            self._index()

    def _index(self) -> None:
        self._chunks = self.store.chunks
        self.previous_row, self.episode_step, self._terminal = self.store.links()
        self.episodes = self.store.episode_numbers()
        # Episodes of one kind have the same fields at the same sizes. Kind 0 has all fields of the spec.
        kinds = {tuple(sorted((key, field.shape) for key, field in self.spec.observations.items())): 0}
        shapes = (tuple(sorted(self.store.field_shapes(number).items())) for number in range(len(self.store)))
        self._kind = np.array([kinds.setdefault(each, len(kinds)) for each in shapes], int)
        self._kinds = list(map(dict, kinds))
        self._weights = self._episode_weights()
        self.first_rows = np.flatnonzero(self.episode_step == 0)
        self.transition_rows = np.flatnonzero(self.episode_step > 0)  # the rows that an action led to
        self._early_rows = self.transition_rows[self.episode_step[self.transition_rows] <= EARLY_STEPS]
        self.next_row = np.full(self.store.rows + 1, -1)  # −1 at an episode's end, and at index −1
        self.next_row[self.previous_row[self.transition_rows]] = self.transition_rows
        self._last_rows = self.transition_rows[self.next_row[self.transition_rows] < 0]
        new = np.arange(len(self._rewards), self.store.rows)
        if len(new):
            rewards = self.store.read("reward", new)
            self._rewards = np.concatenate([self._rewards, np.sign(rewards) if self._clip_rewards else rewards])
            self._actions = np.concatenate([self._actions, self.store.read("action", new)])
        if self._life_ends:
            self._lost = np.concatenate([self._lost, self.store.lives_lost(new[0])]) if len(new) else self._lost
            self._terminal |= self._lost
        self.largest_reward.fill_(float(np.abs(self._rewards).max(initial=0)))

    def sample(
        self,
        size: int,
        length: int,
        *,
        latents: bool = True,
        observations: bool = False,
        every_step: bool = True,
        burn_in: int | None = None,
        choose_full: Callable[[Batch], Tensor] | None = None,
    ) -> Batch:
        """Sample `size` sequences of `length` frames.

        `every_step` says that the loss covers all of a sequence's transitions, and not only the last. With `burn_in`,
        it covers those that `Batch.counted` marks, which all come after that many frames of context. The sequences
        that `choose_full` names then come with full latents too, from the last two frames of their context on.
        """
        rows, mask = self._sample_rows(size, length)
        if burn_in is not None:
            chosen, ends, real, overhang = self._episode_ends(size, length, length - 1 - burn_in)
            rows[chosen], mask[chosen] = ends, real
            first = np.full((size, 1), burn_in)
            first[chosen] += overhang
            counted = mask[:, :-1] & (np.arange(length - 1) >= first)
            batch = self._batch(rows, mask, latents, observations)._replace(counted=self._tensor(counted))
            if choose_full is None or self.encoder is None:
                return batch
            places = choose_full(batch)
            full = self.encode(rows[places.numpy(force=True), max(burn_in - 1, 0) :], self.encoder)
            return batch._replace(full=(places, full))
        if every_step and length > 2 and self._terminal.any():
            self._include_episode_ends(rows, mask)
        return self._batch(rows, mask, latents, observations)

    def sample_contexts(self, size: int, length: int) -> Batch:
        """Sample sequences to imagine from. Each ends where an action was taken, so never at an episode's end."""
        return self.batch_at(self.previous_row[self.sample_indices(size)], length)

    def sample_chunks(self, size: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample rows [B, 1 + steps] from an action on, and the mask of the steps. An episode's last row repeats."""
        return self.chunks_from(self.previous_row[self.sample_indices(size)], steps)

    def chunks_from(self, first: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        rows = [first]
        for _ in range(steps):
            rows.append(np.maximum(self.next_row[rows[-1]], rows[-1]))
        return np.stack(rows, 1), np.diff(rows, axis=0).T > 0

    def discounted_rewards(self, rows: np.ndarray, gamma: float) -> tuple[Tensor, Tensor]:
        """Return the discounted sum of rewards along such rows, and the discount of the last row's value."""
        taken = np.diff(rows) > 0
        total = (self._rewards[rows[:, 1:]] * taken) @ gamma ** np.arange(taken.shape[1])
        discount = gamma ** taken.sum(1) * ~self._terminal[rows[:, -1]]
        return self._tensor(total.astype(np.float32)), self._tensor(discount.astype(np.float32))

    def batch_at(self, last: np.ndarray, length: int) -> Batch:
        """Return the sequences that end at the rows `last`."""
        return self._batch(*self.rows(last, length))

    def sample_indices(self, count: int) -> np.ndarray:
        """Sample transition rows. The one at a fraction u of the store has weight u^recency.

        `early_share` of them come from the first steps of episodes. Every return depends on those steps, but they
        are rare in a task that continues long after the agent has failed.
        """
        early = round(count * self._early_share)
        return np.concatenate(
            [self._choose(self._early_rows, early), self._choose(self.transition_rows, count - early)]
        )

    def rows(self, last: np.ndarray, length: int, gaps: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the row numbers and the mask, both [B, T], of the sequences that end at `last`.

        `gaps` [B, T − 1] are the steps from each frame to the next, by default 1.
        """
        rows = np.empty((len(last), length), np.int64)
        rows[:, -1] = last
        for t in range(length - 1, 0, -1):
            rows[:, t - 1] = self.previous_row[rows[:, t]]
            for further in [] if gaps is None else gaps[:, t - 1] > np.arange(1, gaps.max())[:, None]:
                rows[further, t - 1] = self.previous_row[rows[further, t - 1]]
        mask = np.ones(rows.shape, bool)
        mask[:, :-1] = rows[:, :-1] != rows[:, 1:]
        return rows, mask

    def most_complete_first_rows(self) -> np.ndarray:
        """Return the first rows of the episodes that have the most observation values and actions."""
        sizes = np.array([sum(map(math.prod, kind.values())) for kind in self._kinds])[self._kind]
        sizes += np.array([self.known_actions(number).sum() for number in range(len(sizes))])
        return self.first_rows[sizes == sizes.max()]

    def one_of_each_kind(self) -> np.ndarray:
        """Return first rows that together cover every field and size in the store."""
        return self.first_rows[np.unique(self._kind, return_index=True)[1]]

    def full_sequences(self, steps: int) -> tuple[np.ndarray, int]:
        """Return the rows that end `steps` transitions of one episode, and `steps`, capped at the longest episode."""
        steps = min(steps, int(self.episode_step.max()))
        return np.flatnonzero(self.episode_step >= steps), steps

    def sample_others(self, ends: np.ndarray, steps: int) -> np.ndarray:
        """For each of `ends`, sample the end of another full sequence whose episode has the same known actions."""
        candidates = self.full_sequences(steps)[0]
        known = np.array([self.known_actions(number) for number in range(len(self.store))])
        kinds = np.unique(np.pad(known, ((0, 0), (0, 1))), axis=0, return_inverse=True)[1][self.episodes]
        others = ends.copy()
        for kind in np.unique(kinds[ends]):
            pool, own = candidates[kinds[candidates] == kind], kinds[ends] == kind
            offset = 1 + torch.randint(max(len(pool) - 1, 1), (own.sum(),)).numpy()
            others[own] = pool[(pool.searchsorted(ends[own]) + offset) % len(pool)]
        return others

    def observations(self, rows: np.ndarray) -> Observation:
        """Read observations in the spec's shapes. If episodes differ in fields or sizes, each field has a mask."""
        keys = self.spec.observations
        if not self._kind.any():
            held = {key: ring.read(rows) for key, ring in self._rings.items()}
            return held or {key: self._tensor(self.store.read(observation_name(key), rows)) for key in keys}
        kinds = self._kind[self.episodes[rows.ravel()]]
        samples: list[dict[str, np.ndarray]] = [{} for _ in kinds]
        for kind in np.unique(kinds):
            places = np.flatnonzero(kinds == kind)
            for key in self._kinds[kind]:
                for place, value in zip(places, self.store.read(observation_name(key), rows.flat[places]), strict=True):
                    samples[place][key] = value[None]  # Only arrays of two or more dimensions are padded.
        whole = {key: torch.zeros(1, *field.shape, dtype=field.dtype) for key, field in keys.items()}
        batch, masks = collate([{"": each} for each in (*samples, whole)], strict=True, quiet=True, return_masks=True)
        found = batch[""] | {real_key(key): mask for key, mask in masks[""].items()}
        return {key: to_device(value[:-1, 0].unflatten(0, rows.shape), self.device) for key, value in found.items()}

    @torch.no_grad()
    def encode(self, rows: np.ndarray, encoder: Encoder) -> Tensor:
        """Encode stored rows, each distinct one once. The result has the shape of `rows` in front."""
        distinct, places = np.unique(rows, return_inverse=True)
        parts = np.array_split(distinct, -(-len(distinct) // self.spec.fitting(ENCODE_BATCH)))
        latents = torch.cat([encoder(self.observations(part)) for part in parts])
        return latents[to_device(torch.from_numpy(places.reshape(rows.shape)), latents.device)]

    def latents(self, rows: np.ndarray) -> Tensor:
        """Return the rows' latents, which are empty without an encoder."""
        if self.encoder is None:
            return torch.zeros(*rows.shape, 0, 0)
        return self._latent_cache(rows) if self._latent_cache else self.encode(rows, self.encoder)

    def actions_between(self, rows: np.ndarray) -> Tensor:
        """Return the features [B, T − 1, A] of the actions from each of the rows [B, T] to the next."""
        return self.spec.action.features(self._tensor(self._actions[rows[:, 1:]]))

    def arrivals(self, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features of the action that led to each row, its reward, and whether it is terminal."""
        actions, rewards, terminal = (
            self._tensor(each[rows]) for each in (self._actions, self._rewards, self._terminal)
        )
        return self.spec.action.features(actions), rewards, terminal

    def known_actions(self, episode: int) -> np.ndarray:
        """Return the mask [A] of the action features that an episode has."""
        action = self.spec.action
        known = np.zeros(action.shape, bool)
        for start, stop in self.store.metadata(episode).get("actions", [(0, len(known))]):
            known[start:stop] = True
        return known.repeat(action.classes or 1)

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the reward of each stored transition, and whether it is terminal."""
        return self._rewards[self.transition_rows], self._terminal[self.transition_rows]

    def mean_return(self, start: int, steps: int) -> float | None:
        """Return the mean `steps`-step return of the transitions from row `start` on, clipped as in training.

        A return stops at a termination or a lost life. One cut short by a time limit or the data's end is left out.
        """
        rows = self.transition_rows[self.transition_rows >= start]
        totals, ended = self._rewards[rows].astype(float), self._terminal[rows]
        for _ in range(steps - 1):
            rows = self.next_row[rows]
            running = (rows >= 0) & ~ended
            totals, ended = totals + self._rewards[rows] * running, ended | (self._terminal[rows] & running)
        complete = ended | (rows >= 0)
        return float(totals[complete].mean()) if complete.any() else None

    def _choose(self, rows: np.ndarray, count: int) -> np.ndarray:
        place = torch.rand(count, dtype=torch.float64).numpy() ** (1 / (1 + self._recency))
        if self._weights is None or not len(rows):
            return rows.take((place * len(rows)).astype(int), mode="clip")
        ends = self._weights[self.episodes[rows]].cumsum()
        return rows.take(ends.searchsorted(place * ends[-1]), mode="clip")

    def _episode_weights(self) -> np.ndarray | None:
        """For a mix, return the weight of each episode's rows, by which each set gets its share of the samples."""
        mixes = [metadata.get("mix") for metadata in self.store.all_metadata()]
        if not (mixes and all(mixes)):
            return None
        sets, shares = (np.array([mix[key] for mix in mixes if mix]) for key in ("set", "share"))
        return shares / np.bincount(sets, np.bincount(self.episodes) - 1)[sets]

    def _include_episode_ends(self, rows: np.ndarray, mask: np.ndarray) -> None:
        """Replace some sequences with padded ones at episodes' ends, so that terminations keep their true rate."""
        length = rows.shape[1]
        chosen, ends, real, padding = self._episode_ends(len(rows), length, length - 1)
        rows[chosen] = np.take_along_axis(ends, np.maximum(np.arange(length), padding), 1)
        mask[chosen] = real & (np.arange(length) >= padding)

    def _episode_ends(self, size: int, length: int, steps: int) -> tuple[np.ndarray, ...]:
        """Choose sequences of a batch to replace. Return their places, their new rows and masks, and their overhang.

        With n = `steps` transitions a sequence, most transitions lie in n sequences, but an episode's last in only
        one. The missing ones would overhang the end by 1 to n − 1 steps, so these are added, cut to the episode.
        """
        missing = len(self._last_rows) * (steps - 1)
        share = (1 - self._early_share) * missing / (missing + len(self.transition_rows))
        chosen = np.flatnonzero(torch.rand(size).numpy() < share)
        ends, real = self.rows(self._choose(self._last_rows, len(chosen)), length)
        return chosen, ends, real, torch.randint(1, max(steps, 2), (len(chosen), 1)).numpy()

    def _sample_rows(self, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        return self.rows(self.sample_indices(size), length)

    def _batch(self, rows: np.ndarray, mask: np.ndarray, latents: bool = True, observations: bool = False) -> Batch:
        reached, real = rows[:, 1:], mask[:, :-1]
        found = self.latents(rows) if latents else torch.zeros(*rows.shape, 0, 0)
        return Batch(
            latents=to_device(found, self.device),
            actions=self.actions_between(rows) * self._tensor(real[..., None]),
            rewards=self._tensor(self._rewards[reached] * real),
            terminated=self._tensor(self._terminal[reached] & real),
            mask=self._tensor(mask),
            scene=self._conditions(self, self.episodes[rows[:, -1]]) if self._conditions else {},
            observations=self.observations(rows) if observations or self.encoder is None else None,
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced entries."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).astype(int)]
