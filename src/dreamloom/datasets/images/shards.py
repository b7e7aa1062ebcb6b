"""WebDataset shards: tar files in which the members with one base name form a sample."""

import contextlib
import functools
import itertools
import json
import posixpath
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.core.devices import launched_processes, launched_rank
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import is_lfs_pointer
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images.captions import (
    SIDECAR_SUFFIXES,
    Annotation,
    Sidecars,
    account_for_samples,
    as_label,
    check_selected_columns,
    read_json_sidecar,
)
from dreamloom.datasets.images.decode import LFS_REASON, SUFFIXES, CorruptError, decode_text
from dreamloom.datasets.images.source import ImageSource, cached_arrays, file_version

NO_LABEL, BAD_LABEL = -1, -2
MAX_LABEL_BYTES = 256
# Members as offset and size, or zeros. `json` is set if it has the caption. `label` indexes the shard's labels.
ROW = np.dtype([("picture", "<i8", 2), ("text", "<i8", 2), ("json", "<i8", 2), ("label", "<i8")])
_WHOLE_NUMBER = re.compile(r"-?\d{1,17}")
Members = dict[str, tarfile.TarInfo]


class ShardIndex(NamedTuple):
    rows: np.ndarray
    labels: list[str]
    account: dict[str, Any]
    damaged: dict[str, str]


class ShardSource(ImageSource):
    """Indexes each shard's tar headers once, in `cache`, so that reading a sample takes one seek."""

    format = "wds"

    def __init__(self, root: Path, names: list[str], cache: Path, params: DatasetParams) -> None:
        super().__init__(root, names)
        self._cache, self._params = cache / "shards", params
        self._index = functools.lru_cache(64)(self._load_index)
        sizes, labels = [0] * len(names), Counter[str]()
        # Each rank starts at a different shard, so it finds most indices already cached by other ranks.
        first = len(names) * launched_rank() // launched_processes()
        for shard in (*range(first, len(names)), *range(first)):
            index = self._index(shard)
            sizes[shard] = len(index.rows)
            labels.update(index.labels[number] for number in index.rows["label"].tolist() if number >= 0)
            self.has_text |= bool(index.rows["text"].any() or index.rows["json"].any())
            self.account.merge(Inventory.from_json(index.account))
            self.damaged |= index.damaged
        self._set_shards(sizes)
        check_selected_columns(params, self.account, root)
        numbers = [label for label in labels if _WHOLE_NUMBER.fullmatch(label)]
        if 2 * sum(map(labels.__getitem__, numbers)) >= labels.total():
            self._set_numbered(map(int, numbers))
        else:
            self.labels = tuple(sorted(labels, key=natural_order))

    def picture(self, index: int) -> bytes:
        shard, row = self._locate(index)
        return self._read(shard, *self._index(shard).rows[row]["picture"])

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        shard, row = self._locate(index)
        entry = self._index(shard).rows[row]
        label = self._index(shard).labels[entry["label"]] if entry["label"] >= 0 else None
        if entry["label"] == BAD_LABEL or (self.numbered and label and not _WHOLE_NUMBER.fullmatch(label)):
            raise CorruptError("its .cls is not a whole number" if self.numbered else "its .cls is not a class name")
        text = decode_text(self._read(shard, *entry["text"])) if entry["text"][0] else None
        if not text and entry["json"][0]:
            text = read_json_sidecar(self._read(shard, *entry["json"]), self._params, Inventory()).text
        return str(int(label)) if label and self.numbered else label, text

    def describe(self, index: int) -> str:
        shard, row = self._locate(index)
        path, offset = self.root / self.names[shard], self._index(shard).rows[row]["picture"][0]
        with contextlib.suppress(tarfile.TarError, OSError), tarfile.open(path, "r:") as tar:
            return next((f"{each.name} in {path}" for each in tar if each.offset_data == offset), str(path))
        return f"sample {row} of {path}"

    def _read(self, shard: int, offset: int, size: int) -> bytes:
        with (self.root / self.names[shard]).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def _load_index(self, shard: int) -> ShardIndex:
        path = self.root / self.names[shard]
        key = repr((file_version(path), self._params.label_column, self._params.text_column))

        def build() -> dict[str, np.ndarray]:
            with path.open("rb") as file:
                index = _build_index(path, file, self._params)
            return {"rows": index.rows, "notes": np.frombuffer(json.dumps(index[1:]).encode(), np.uint8)}

        try:
            stored = cached_arrays(self._cache, key, build)
        except OSError as error:
            account = Inventory()
            account.skip("files", "damaged", path)
            return ShardIndex(np.zeros(0, ROW), [], account.to_json(), {str(path): error.strerror or str(error)})
        return ShardIndex(stored["rows"], *json.loads(stored["notes"].tobytes()))


def _build_index(path: Path, file: BinaryIO, params: DatasetParams) -> ShardIndex:
    def content(member: tarfile.TarInfo) -> bytes:
        file.seek(member.offset_data)
        return file.read(member.size)

    members, damage = _list_members(file)
    account, damaged, rows, used = Inventory(), {}, [], set()
    labels: dict[str, int] = {}
    for sample in _samples(members):
        used |= {member.offset_data for member in sample.values()}
        annotation = Annotation()
        try:
            if "json" in sample:
                annotation = read_json_sidecar(content(sample["json"]), params, account)
        except CorruptError as error:
            damaged[f"{sample['json'].name} in {path}"] = str(error)
        label = NO_LABEL
        try:
            if "label" in sample and sample["label"].size > MAX_LABEL_BYTES:
                raise CorruptError
            if name := (as_label(content(sample["label"])) if "label" in sample else None) or annotation.label:
                label = labels.setdefault(name, len(labels))
        except CorruptError:
            label = BAD_LABEL
        spans = {role: (member.offset_data, member.size) for role, member in sample.items()}
        rows.append((spans["picture"], spans.get("text", (0, 0)), spans["json"] if annotation.text else (0, 0), label))
    for member in members:
        if member.offset_data not in used:
            kind = kind_of(Path(member.name))
            reason = "a link" if not member.isfile() else "a further picture of its sample" if kind in SUFFIXES else ""
            account.skip("files", f"{kind} in a shard, {reason or 'not read'}", f"{member.name} in {path}")
    table = np.array(rows, ROW)
    account.use("files", "members of shards", count=len(used))
    account_for_samples(account, (table["label"] >= 0).tolist(), (table["text"] + table["json"]).any(1).tolist())
    if damage and rows:
        damaged[str(path)] = f"the rest is damaged after {len(rows)} sample(s)"
    elif damage:
        damaged[str(path)] = LFS_REASON if is_lfs_pointer(path) else f"it is not a whole tar file ({damage})"
    if damage and not rows:
        account.skip_file(path, "damaged")
    else:
        account.use("files", "shards, up to their damage" if damage else "shards")
    return ShardIndex(table, list(labels), account.to_json(), damaged)


def _list_members(file: BinaryIO) -> tuple[list[tarfile.TarInfo], str | None]:
    """Return the members that are not folders or hidden, and the reason if the archive is damaged.

    The last sample before any damage may be incomplete, and is left out.
    """
    members = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not member.isdir() and not posixpath.basename(member.name).startswith("."):
                    members.append(member)
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops silently at a broken header.
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        last = _key(members[-1].name) if members else None
        while members and _key(members[-1].name) == last:
            members.pop()
        return members, str(error)
    return members, None


def _samples(members: list[tarfile.TarInfo]) -> Iterator[Members]:
    """Yield each sample's members by role ("picture", "text", "label", "json"), in the order of the images."""
    for segment in _without_repeats([member for member in members if member.isfile()]):
        pictures = [name for name in segment if name.lower().endswith(SUFFIXES)]
        sidecars = dict(zip(pictures, Sidecars(segment).pair(pictures), strict=True))
        paired = {name for own in sidecars.values() for name in own.values()}
        groups: dict[str, list[str]] = defaultdict(list)
        for name in segment:
            if name in sidecars or name not in paired:
                groups[_key(name)].append(name)
        found = {picture: own for group in groups.values() for picture, own in _split_group(group, sidecars)}
        for picture in filter(found.__contains__, pictures):
            yield {role: segment[name] for role, name in (found[picture] | {"picture": picture}).items()}


def _split_group(names: list[str], sidecars: dict[str, dict[str, str]]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the samples among the images and the unpaired files that share a WebDataset key.

    `a.png` is the main image, and `a.depth.png` an extra that is left out unless it has a sidecar of
    its own. With no file named after the key alone, as in `img.001.png`, the dots are part of the names.
    """
    pictures = sorted((name for name in names if name in sidecars), key=lambda name: not _is_plain(name))
    if not pictures:
        return
    main, *extras = pictures
    own = dict(sidecars[main])
    unpaired = sorted((name for name in names if name not in sidecars), key=lambda name: not _is_plain(name))
    one_sample = not extras or any(map(_is_plain, names)) or (unpaired and not any(map(sidecars.get, pictures)))
    for name in unpaired if one_sample else ():
        for role, suffixes in SIDECAR_SUFFIXES.items():
            if name.lower().endswith(suffixes):
                own.setdefault(role, name)
    yield main, own
    for picture in extras:
        if not one_sample or any(name != own.get(role) for role, name in sidecars[picture].items()):
            yield picture, sidecars[picture]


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
    """The WebDataset key: the path up to the first dot of the file name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _is_plain(name: str) -> bool:
    return posixpath.basename(name).count(".") == 1
