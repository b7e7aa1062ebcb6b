"""WebDataset shards: tar files in which the members with one base name form a sample."""

import functools
import itertools
import json
import os
import posixpath
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.core.launch import launched_processes, launched_rank
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images import captions
from dreamloom.datasets.images.decode import SUFFIXES, CorruptError, reason_of
from dreamloom.datasets.images.source import ImageSource, account_for_shard, cached_arrays, file_version

_WHOLE_NUMBER = re.compile(r"-?\d{1,17}")
Index = dict[str, np.ndarray]
Members = dict[str, tarfile.TarInfo]


class ShardSource(ImageSource):
    """Indexes each shard's tar headers once, in `cache`, so that reading a sample takes one seek."""

    format = "wds"

    def __init__(self, root: Path, names: list[str], cache: Path, params: DatasetParams) -> None:
        super().__init__(root, names)
        self._cache, self._params = cache / "shards", params
        self._index = functools.lru_cache(64)(self._load_index)
        sizes, labels = [0] * len(names), Counter[str]()
        # Each rank starts at a different shard, so it finds most indices already cached by other ranks.
        for shard in np.roll(range(len(names)), len(names) * launched_rank() // launched_processes()):
            index = self._index(shard)
            account, damaged = json.loads(index["notes"].item())
            sizes[shard] = len(index["spans"])
            labels.update(filter(None, index["labels"].tolist()))
            self.has_text |= bool(index["spans"][:, 1:].any())
            self.account.merge(Inventory.from_json(account))
            self.damaged |= damaged
        self.bounds = np.cumsum([0, *sizes])
        captions.check_columns(captions.columns_in(self.account), params, root)
        numbers = list(filter(_WHOLE_NUMBER.fullmatch, labels))
        self.numbered = 2 * sum(labels[each] for each in numbers) >= labels.total()
        classes = sorted(set(map(int, numbers))) if self.numbered else sorted(labels, key=natural_order)
        self.labels = tuple(map(str, classes))

    def picture(self, index: int) -> bytes:
        shard, row = self._locate(index)
        return _read(self.root / self.names[shard], *self._index(shard)["spans"][row, 0])

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        shard, row = self._locate(index)
        path, label = self.root / self.names[shard], str(self._index(shard)["labels"][row])
        if self.numbered and label and not _WHOLE_NUMBER.fullmatch(label):
            raise CorruptError("its .cls is not a whole number")
        _, text_span, json_span = self._index(shard)["spans"][row]
        text = captions.as_text(_read(path, *text_span)) if text_span.any() else None
        if not text and json_span.any():
            text = captions.from_json(_read(path, *json_span), self._params, Inventory()).get("text")
        return str(int(label)) if label and self.numbered else label or None, text

    def describe(self, index: int) -> str:
        shard, row = self._locate(index)
        return f"{os.fsdecode(self._index(shard)['names'][row])} in {self.root / self.names[shard]}"

    def _load_index(self, shard: int) -> Index:
        path, params = self.root / self.names[shard], self._params
        key = f"{file_version(path)} {params.label_column} {params.text_column}"
        try:
            return cached_arrays(self._cache, key, lambda: _build_index(path, *_list_members(path), params))
        except OSError as error:  # It may pass, so it is not cached.
            return _build_index(path, [], reason_of(error), params)


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def _build_index(path: Path, members: list[tarfile.TarInfo], damage: str | None, params: DatasetParams) -> Index:
    """Return each sample's image name and label, and as `notes` the shard's account and damage, in JSON.

    `spans` [N, 3, 2] has the offset and size of the image, its caption file, and a JSON file with a caption, or zeros.
    """
    account, damaged, used = Inventory(), dict[str, str](), set()
    names, labels, spans = [], [], []
    for segment in _without_repeats([member for member in members if member.isfile()]):
        span = {name: (member.offset_data, member.size) for name, member in segment.items()}
        for picture, own in _samples(list(segment)).items():
            annotation, unread = captions.read_sidecars(own, lambda name: _read(path, *span[name]), params, account)  # noqa: B023
            damaged |= {f"{name} in {path}": reason for name, reason in unread.items()}
            used |= {segment[name] for name in (picture, *own.values())}
            names.append(os.fsencode(picture))
            labels.append(annotation.get("label", "")[: captions.MAX_LABEL_BYTES])
            files = (picture, own.get("text"), "text" in annotation and own["json"])
            spans.append([span[name] if name else (0, 0) for name in files])
    for member in members:
        if member not in used:
            kind = kind_of(Path(member.name))
            reason = "a link" if not member.isfile() else "a further picture of its sample" if kind in SUFFIXES else ""
            account.skip("files", f"{kind} in a shard, {reason or 'not read'}", f"{member.name} in {path}")
    table = np.array(spans, np.int64).reshape(-1, 3, 2)
    account.use("files", "members of shards", count=len(used))
    captions.account_for_samples(account, map(bool, labels), (bool(each.any()) for each in table[:, 1:]))
    damaged |= account_for_shard(account, path, len(names), damage)
    notes = np.array(json.dumps([account.to_json(), damaged]))
    return {"names": np.array(names, bytes), "labels": np.array(labels, str), "spans": table, "notes": notes}


def _list_members(path: Path) -> tuple[list[tarfile.TarInfo], str | None]:
    """Return the members that are not folders or hidden, and the reason if the archive is damaged.

    The last sample before any damage may be incomplete, and is left out.
    """
    members = []
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                if member.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not member.isdir() and not posixpath.basename(member.name).startswith("."):
                    members.append(member)
            if _read(path, tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")  # tarfile stops silently at a broken header.
    except (tarfile.TarError, ValueError, OverflowError) as error:
        last = _key(members[-1].name) if members else None
        while members and _key(members[-1].name) == last:
            members.pop()
        return members, f"it is not a whole tar file ({error})"
    return members, None


def _samples(names: list[str]) -> dict[str, dict[str, str]]:
    """Return the images that are samples, in order, with their sidecars by role.

    `a.png` is a main image, and `a.depth.png` an extra that is left out unless it has a sidecar of its own. With no
    file named after the WebDataset key alone, as in `img.001.png`, the dots are part of the names.
    """
    samples = captions.pair_sidecars([name for name in names if name.lower().endswith(SUFFIXES)], names)
    paired = {name for own in samples.values() for name in own.values()}
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names, key=lambda name: not _is_plain(name)):
        if name not in paired:
            groups[_key(name)].append(name)
    for group in groups.values():
        pictures, unpaired = (
            [name for name in group if name in samples],
            [name for name in group if name not in samples],
        )
        if len(pictures) == 1 or _is_plain(group[0]) or (unpaired and not any(map(samples.get, pictures))):
            for name in filter(captions.sidecar_role, unpaired if pictures else ()):
                samples[pictures[0]].setdefault(captions.sidecar_role(name), name)
            for extra in pictures[1:]:
                if samples[extra].items() <= samples[pictures[0]].items():
                    del samples[extra]
    return samples


def _without_repeats(members: list[tarfile.TarInfo]) -> Iterator[Members]:
    """Split the members where a name comes again, as in shards that were joined."""
    segment: Members = {}
    for member in members:
        name = member.name.removeprefix("./")
        if name in segment:
            last_key, last_names = next(itertools.groupby(reversed(segment), _key))
            begun = list(last_names) if last_key == _key(name) else []
            carried = {each: segment.pop(each) for each in ([] if name in begun else reversed(begun))}
            yield segment
            segment = carried
        segment[name] = member
    yield segment


def _key(name: str) -> str:
    """Return the WebDataset key: the path up to the first dot of the file name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _is_plain(name: str) -> bool:
    return posixpath.basename(name).count(".") == 1
