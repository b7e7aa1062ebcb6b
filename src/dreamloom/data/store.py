"""The episode store: episodes of frames on disk. docs/formats.md describes its files."""

import bisect
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from dreamloom.core.errors import UserError, check_version
from dreamloom.core.files import Checksum, write_text
from dreamloom.core.spec import Spec
from dreamloom.data.chunk_log import FILES, ChunkLog
from dreamloom.data.chunks import Chunk, pack, read_rows

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
POSE = "pose"  # an array of (x, y, yaw), in episodes of navigation
LIFE_LOST = "life_lost"  # a bool array, stored only in chunks where a life is lost
DEMONSTRATION = "demonstration"  # the `source` of the chunks with which an online run's store may begin

End = Literal["terminated", "truncated"]


class Extent(NamedTuple):
    chunks: int
    episodes: int
    transitions: int


def observation_name(key: str) -> str:
    return f"observation/{key}"


def is_store(folder: Path) -> bool:
    """Whether the folder is an episode store, even one that has lost its store.json."""
    return (folder / "store.json").exists() or all((folder / name).exists() for name in FILES)


class EpisodeStore:
    """Stores episodes as chunks of consecutive rows. Several episodes may grow at once, so their chunks interleave.

    A row holds an observation with the action and reward that led to it; in an episode's first row these two are
    zero. Rows are numbered in the order of writing. Each chunk names its own arrays, so episodes may differ in
    cameras and sizes. Only the index is held in memory.

    A damaged store opens with its whole chunks, and `damage` names what was lost. It cannot be written to.
    """

    def __init__(self, path: Path, verify_from: int | None = None) -> None:
        """Open a store, and check the chunks from number `verify_from` on now. The others are checked when read."""
        self.path = path
        try:
            meta = json.loads((path / "store.json").read_bytes())
            check_version(meta["format_version"], FORMAT_VERSION, f"The episode store {path}")
            self.spec = Spec.from_json(meta["spec"])
            self.origin: dict[str, Any] = dict(meta["origin"])  # the config values it was recorded with
        except FileNotFoundError:
            raise UserError(f"{path} is not an episode store: it has no store.json.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path / 'store.json'} is damaged. Restore it from a copy.") from None
        names = {*map(observation_name, self.spec.observations), "action", "reward", POSE, LIFE_LOST}
        self.log = ChunkLog(path, names, verify_from)
        self.damage, self.warnings = self.log.damage, self.log.warnings
        if not Checksum(path / "store.json").matches():
            self.warnings.append(f"{path / 'store.json'} has changed since dreamloom wrote it.")
        given = list(itertools.takewhile(lambda chunk: chunk["source"] == DEMONSTRATION, self.log.chunks))
        self.rewind(len(given))
        self.demonstrated = Extent(self.chunks, len(self), self.transitions)
        self.undo_rewind()
        for warning in self.warnings:
            logger.warning("%s", warning)

    @classmethod
    def create(
        cls, path: Path, spec: Spec, origin: dict[str, Any] | None = None, verify_from: int | None = None
    ) -> "EpisodeStore":
        """Open the store at `path` to append episodes of this `spec` and `origin`, creating it if needed."""
        if not (path / "store.json").exists():
            if any((path / name).exists() and (path / name).stat().st_size for name in FILES):
                raise UserError(f"The episode store {path} has lost its store.json. Restore it from a copy.")
            path.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                (path / name).touch()
            Checksum(path / "store.json").path.unlink(missing_ok=True)
            text = json.dumps({"format_version": FORMAT_VERSION, "spec": spec.to_json(), "origin": origin or {}})
            write_text(path / "store.json", text)
            Checksum(path / "store.json").record(len(text))
            Checksum(path / "index.jsonl").record(0)
        store = cls(path, verify_from)
        store.require_appendable(spec, origin or {})
        return store

    def __len__(self) -> int:
        """The number of episodes, finished or not."""
        return len(self._episodes)

    @property
    def rows(self) -> int:
        return self._starts[-1]

    @property
    def chunks(self) -> int:
        return len(self._starts) - 1

    @property
    def transitions(self) -> int:
        return self.rows - len(self)

    # Writing

    def append(
        self,
        arrays: Mapping[str, np.ndarray],
        episode: int | None = None,
        end: End | None = None,
        source: str = "",
        metadata: dict[str, Any] | None = None,
    ) -> int:
        """Add rows to an episode, or begin a new one with its `metadata`. Returns the episode's number."""
        chunk, payload = self._pack(arrays, episode, end)
        chunk |= {"source": source} | ({"facts": metadata} if metadata else {})
        if self.chunks == len(self.log.chunks):
            self.log.append(chunk, payload)
        elif not self._equals_next_hidden(chunk):
            raise ValueError("the store was rewound and holds other rows here; call undo_rewind() first")
        self._unhide_next()
        return chunk["episode"]

    def rewind(self, chunks: int) -> None:
        """Hide all but the first `chunks` chunks. The rest stay on disk, and reappear when appended again."""
        if chunks > len(self.log.chunks):
            self.require(chunks)
        self._starts = [0]
        self._episodes: list[list[int]] = []
        while self.chunks < chunks:
            self._unhide_next()

    def follow(self, chunks: int) -> None:
        """Read the index lines that another process appended, then rewind to `chunks`."""
        self.log.read_index()
        self.rewind(chunks)

    def digest(self, chunks: int) -> int:
        """Return a checksum of the first `chunks` chunks, by which a checkpoint recognises its store."""
        return zlib_ng.crc32(np.array([chunk["crc32"] for chunk in self.log.chunks[:chunks]], "<u4").data)

    def require(self, chunks: int, digest: int | None = None) -> None:
        """Raise `UserError` unless the store holds the `chunks` chunks that a checkpoint was saved with."""
        if chunks > (intact := self.log.intact):
            raise self._refusal(f"{self.path} has {intact} whole chunks in a row where the checkpoint expects {chunks}")
        if digest is not None and digest != self.digest(chunks):
            raise self._refusal(f"{self.path} holds other episodes than the checkpoint was saved with")

    def require_appendable(self, spec: Spec, origin: Mapping[str, Any]) -> None:
        """Raise `UserError` unless episodes of this `spec` and `origin` would mean the same as the stored ones."""
        causes = [self.spec.difference(spec)]
        if bool(origin) != bool(self.origin):
            causes.append("only one of the two was recorded from an environment")
        for section, values in self.origin.items():  # A key that a later release added is not compared.
            given = origin.get(section, {})
            stated = values if isinstance(values, dict) else {}
            causes += [f"{section}.{key} differs" for key, value in stated.items() if given.get(key, value) != value]
        if cause := next(filter(None, causes), None):
            raise UserError(
                f"{self.path} holds episodes of another environment or other settings: {cause}. Use another folder."
            )

    def repair(self) -> None:
        """Set aside everything from the first lost chunk on. For a writer that will produce those chunks again."""
        if self.damage:
            self.log.truncate(self.log.intact)
            self.undo_rewind()

    def conflicts(self, arrays: Mapping[str, np.ndarray], episode: int | None, end: End | None) -> bool:
        """Whether a rewound store holds other rows at the place where these would go."""
        return self.chunks < len(self.log.chunks) and not self._equals_next_hidden(self._pack(arrays, episode, end)[0])

    def hidden_sources(self) -> set[str]:
        """The `source` values of the chunks that `rewind` has hidden."""
        return {chunk["source"] for chunk in self.log.chunks[self.chunks :]}

    def undo_rewind(self) -> None:
        """Make every stored chunk visible again."""
        self.rewind(len(self.log.chunks))

    def drop_last(self) -> None:
        """Delete the newest episode. It must have been written after all the others."""
        first = self._episodes[-1][0]
        if len(self._episodes[-1]) != len(self.log.chunks) - first:
            raise ValueError("the last episode's chunks lie among those of others")
        self.log.require_undamaged()
        self.log.truncate(first)
        self.undo_rewind()

    def sync(self) -> None:
        self.log.sync()

    # Reading

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Read array `name` at the given row numbers, as [*rows.shape, *row_shape]."""
        wanted, inverse = np.unique(rows, return_inverse=True)
        parts = []
        with self.log.data.open("rb", buffering=0) as file:
            for index, group in itertools.groupby(wanted.tolist(), self._chunk_of):
                chunk = self.log.chunks[index]
                try:
                    parts += read_rows(file, chunk, name, [row - self._starts[index] for row in group])
                except zlib_ng.error:  # type: ignore[misc]  # Its stub declares an instance.
                    raise self._refusal(f"{self.log.data} is damaged in episode {chunk['episode']}") from None
        return np.stack([parts[position] for position in inverse.ravel()]).reshape(*rows.shape, *parts[0].shape)

    def episode(self, number: int) -> dict[str, np.ndarray]:
        """Every array of one episode, with T + 1 rows for T actions."""
        pieces = [arrays for arrays, _ in self.pieces(number)]
        if any(LIFE_LOST in piece for piece in pieces):
            pieces = [{LIFE_LOST: np.zeros(len(piece["reward"]), bool)} | piece for piece in pieces]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def pieces(self, number: int) -> Iterator[tuple[dict[str, np.ndarray], End | None]]:
        """Yield an episode's chunks as they were passed to `append`."""
        for index in self._episodes[number]:
            chunk = self.log.chunks[index]
            yield {name: self.read(name, self._rows_of(index)) for name in chunk["arrays"]}, chunk["end"]

    def length(self, number: int) -> int:
        """An episode's number of actions."""
        return sum(self.log.chunks[index]["rows"] for index in self._episodes[number]) - 1

    def end(self, number: int) -> End | None:
        """How an episode ended. None if it is still running or was cut off."""
        return self.log.chunks[self._episodes[number][-1]]["end"]

    def metadata(self, number: int) -> dict[str, Any]:
        """An imported episode's metadata. docs/formats.md lists the keys."""
        return self.log.chunks[self._episodes[number][0]].get("facts", {})

    def all_metadata(self) -> list[dict[str, Any]]:
        return list(map(self.metadata, range(len(self))))

    def field_shapes(self, number: int) -> dict[str, tuple[int, ...]]:
        """The shape of each observation field that the episode has."""
        arrays = self.log.chunks[self._episodes[number][0]]["arrays"]
        names = {key: observation_name(key) for key in self.spec.observations}
        return {key: tuple(arrays[name]["shape"]) for key, name in names.items() if name in arrays}

    def episode_numbers(self) -> np.ndarray:
        """The episode of each row."""
        return np.repeat(np.array([c["episode"] for c in self.log.chunks[: self.chunks]], int), np.diff(self._starts))

    def links(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: the previous row (itself for a first row), its episode step, and whether it is terminal."""
        previous, episode_step, terminal = np.empty(self.rows, int), np.empty(self.rows, int), np.zeros(self.rows, bool)
        for number, chunks in enumerate(self._episodes):
            rows = np.concatenate([self._rows_of(index) for index in chunks])
            previous[rows[0]], previous[rows[1:]], episode_step[rows] = rows[0], rows[:-1], np.arange(len(rows))
            terminal[rows[-1]] = self.end(number) == "terminated"
        return previous, episode_step, terminal

    def lives_lost(self, start: int) -> np.ndarray:
        """Whether a life was lost in each row from `start` on. `start` must be a chunk's first row."""
        lost = np.zeros(self.rows - start, bool)
        for index in range(self._chunk_of(start), self.chunks):
            if LIFE_LOST in self.log.chunks[index]["arrays"]:
                lost[self._rows_of(index) - start] = self.read(LIFE_LOST, self._rows_of(index))
        return lost

    def _chunk_of(self, row: int) -> int:
        if not 0 <= row < self.rows:
            raise IndexError(f"row {row} of {self.rows}")
        return bisect.bisect_right(self._starts, row) - 1

    def _rows_of(self, index: int) -> np.ndarray:
        return np.arange(self._starts[index], self._starts[index + 1])

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"{problem}. Restore the episode store from a copy, or train into a new --out, where "
            f"dataset.data_dir={self.path} reads the whole episodes."
        )

    def _pack(self, arrays: Mapping[str, np.ndarray], episode: int | None, end: End | None) -> tuple[Chunk, list[Any]]:
        chunk, payload = pack(arrays)
        if episode is not None and self.end(episode):
            raise ValueError(f"episode {episode} has ended")
        return {"episode": len(self) if episode is None else episode, "end": end} | chunk, payload

    def _equals_next_hidden(self, chunk: Chunk) -> bool:
        stored = self.log.chunks[self.chunks]  # Chunks of earlier releases have no `array_crc32`.
        return all(stored.get(key) == value for key, value in chunk.items() if key != "array_crc32")

    def _unhide_next(self) -> None:
        chunk = self.log.chunks[self.chunks]
        if chunk["episode"] == len(self):
            self._episodes.append([])
        self._episodes[chunk["episode"]].append(self.chunks)
        self._starts.append(self.rows + chunk["rows"])
