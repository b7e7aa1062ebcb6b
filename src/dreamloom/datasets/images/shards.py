"""WebDataset shards: tar files in which the members with one base name form a sample."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tarfile
import uuid
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.core.distributed import launched_processes, launched_rank
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import is_lfs_pointer
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images import tars
from dreamloom.datasets.images.captions import Annotation, account_for_samples, as_label, read_json_sidecar
from dreamloom.datasets.images.decode import LFS_REASON, SUFFIXES, CorruptError, decode_text
from dreamloom.datasets.images.metadata import check_selected_columns
from dreamloom.datasets.images.source import Source, file_version

NO_LABEL, BAD_LABEL = -1, -2
MAX_LABEL_BYTES = 256
# Members as offset and size, or zeros. `json` is set if it has the caption. `label` indexes the shard's labels.
ROW = np.dtype([("picture", "<i8", 2), ("text", "<i8", 2), ("json", "<i8", 2), ("label", "<i8")])
_WHOLE_NUMBER = re.compile(r"-?\d{1,17}")


class Index(NamedTuple):
    rows: np.ndarray
    labels: list[str]
    account: dict[str, Any]
    damaged: dict[str, str]


class ShardSource(Source):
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

    def _load_index(self, shard: int) -> Index:
        """Load a shard's index from the cache, or build it. That of an unreadable or cut shard is not cached."""
        path = self.root / self.names[shard]
        key = repr((file_version(path), self._params.label_column, self._params.text_column))
        stored = self._cache / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.npz"
        with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(stored) as saved:
            return Index(saved["rows"], *json.loads(saved["notes"].tobytes()))
        try:
            with path.open("rb") as file:
                index = _build_index(path, file, self._params)
        except OSError as error:
            account = Inventory()
            account.skip("files", "damaged", path)
            return Index(np.zeros(0, ROW), [], account.to_json(), {str(path): error.strerror or str(error)})
        if str(path) not in index.damaged:
            with contextlib.suppress(OSError):
                self._cache.mkdir(parents=True, exist_ok=True)
                partial = stored.with_name(f"{uuid.uuid4().hex}.npz")
                np.savez(partial, rows=index.rows, notes=np.frombuffer(json.dumps(index[1:]).encode(), np.uint8))
                partial.replace(stored)
        return index


def _build_index(path: Path, file: BinaryIO, params: DatasetParams) -> Index:
    def content(member: tarfile.TarInfo) -> bytes:
        file.seek(member.offset_data)
        return file.read(member.size)

    members, damage = tars.list_members(file)
    account, damaged, rows, used = Inventory(), {}, [], set()
    labels: dict[str, int] = {}
    for sample in tars.samples(members):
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
    return Index(table, list(labels), account.to_json(), damaged)
