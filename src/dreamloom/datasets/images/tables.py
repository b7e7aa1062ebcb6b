"""Hugging Face data sets on disk: Arrow or Parquet files with an image column and a label or a text."""

import json
import posixpath
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.core.errors import UserError, import_extra
from dreamloom.datasets.files import is_lfs_pointer
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images.captions import USUAL_COLUMNS, account_for_columns, as_text, choose_column
from dreamloom.datasets.images.decode import LFS_REASON, CorruptError
from dreamloom.datasets.images.source import ImageSource

ARROW_FILE_MAGIC = b"ARROW1\0\0"  # An Arrow file is this prefix followed by an Arrow stream.
MAX_PARQUET_IN_MEMORY = 2**29  # bytes


def listed_tables(root: Path, names: list[str]) -> list[str]:
    """Return the files that `state.json` lists, even missing ones, leaving out the caches of `map` and `filter`."""
    kept = []
    for folder in dict.fromkeys(posixpath.dirname(name) for name in names):
        try:
            state = json.loads((root / folder / "state.json").read_bytes())
            kept += [posixpath.join(folder, Path(entry["filename"]).name) for entry in state["_data_files"]]
        except (OSError, ValueError, KeyError, TypeError):
            own = (name for name in names if posixpath.dirname(name) == folder)
            kept += [name for name in own if not posixpath.basename(name).startswith("cache-")]
    return kept


def is_metadata_table(path: Path, image_column: str | None = None) -> bool:
    """Return whether a Parquet file has no image column, so that at most it describes the images beside it."""
    try:
        schema = import_extra("pyarrow.parquet", "images", "Reading Parquet").read_schema(path)
    except (OSError, ValueError):
        return path.name.lower() == "metadata.parquet"
    holds_files = any("binary" in str(field.type) for field in schema)
    return not (holds_files or choose_column(schema.names, "image", DatasetParams(image_column)))


def _class_name(value: object) -> str | None:
    """Return a label as text. Strings and numbers stay as they are written, since runs store them as class names."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if as_text(value) is None else str(value)


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """Return the column descriptions that `datasets` keeps in a schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


class TableSource(ImageSource):
    """A shard is a record batch or a row group. A large Parquet set keeps only the groups of `buffer` rows decoded."""

    format = "hf"

    def __init__(self, root: Path, names: list[str], columns: DatasetParams, buffer: int) -> None:
        super().__init__(root, names)
        self._arrow = import_extra("pyarrow", "images", "An Arrow or Parquet data set")
        self._parquet = import_extra("pyarrow.parquet", "images", "An Arrow or Parquet data set")
        self._wanted = columns
        self._columns: dict[str, str] = {}
        self._class_names: list[str] = []
        self.names_files = False  # whether rows may give a file name in place of an image
        self._shards: list[tuple[Path, int, Any]] = []  # file, row group number or batch offset, Arrow schema
        self._groups: OrderedDict[int, Any] = OrderedDict()
        self._lock = threading.Lock()
        sizes: list[int] = []
        labels = set()
        for name in names:
            before = len(sizes)
            try:
                for position, schema, size, values in self._scan(root / name):
                    self._shards.append((root / name, position, schema))
                    sizes.append(size)
                    labels.update(values)
            except (self._arrow.ArrowException, OSError, UnicodeDecodeError) as error:
                reason = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
                self.damaged[str(root / name)] = LFS_REASON if is_lfs_pointer(root / name) else reason
            if str(root / name) not in self.damaged:
                self.account.use("files", "tables")
            elif len(sizes) > before:
                self.account.use("files", "tables, up to their damage", root / name)
            else:
                self.account.skip_file(root / name, "damaged")
        self._set_shards(sizes)
        parquet = {path for path, _, schema in self._shards if schema is None}
        self.random_access = sum(path.stat().st_size for path in parquet) <= MAX_PARQUET_IN_MEMORY
        self._buffer = len(self) if buffer and self.random_access else buffer
        self.account.use("rows", "samples", count=len(self))
        self.has_text = "text" in self._columns
        labels -= {None, -1} if self._class_names else {None}  # In a ClassLabel, -1 means unlabelled.
        if not all(type(label) is int for label in labels):
            self.labels = tuple(sorted(filter(None, set(map(_class_name, labels))), key=natural_order))
        elif self._class_names and labels <= set(range(len(self._class_names))):
            self.labels = tuple(self._class_names)
        else:
            self._set_numbered(labels)

    @property
    def listing(self) -> str:
        return super().listing + self._columns.get("image", "").encode().hex()

    def picture(self, index: int) -> bytes:
        value = self._cell(index, "image")
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and self.file(value).is_file():
            return self.file(value).read_bytes()
        if not isinstance(value, bytes):
            raise CorruptError(f"there is no file {value}" if isinstance(value, str) else "it holds no picture")
        return value

    def file(self, name: str) -> Path:
        """The path of an image that a row gives by file name."""
        return self.root / name

    def column(self, name: str) -> np.ndarray:
        """Read a whole column into memory."""
        parts = []
        for path, position, schema in self._shards:
            if schema is None:
                with self._parquet.ParquetFile(path) as file:
                    parts += file.read_row_group(position, [name])[name].to_pylist()
            else:
                parts += self._read_batch(path, position, schema)[0][name].to_pylist()
        return np.fromiter(parts, object, len(parts))

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        label, text = self._cell(index, "label") if self.labels else None, self._cell(index, "text")
        if type(label) is int and self._class_names and not self.numbered:
            label = self._class_names[label] if label >= 0 else None
        return _class_name(label), as_text(text)

    def describe(self, index: int) -> str:
        path = self._shards[self._locate(index)[0]][0]
        first = next(number for number, shard in enumerate(self._shards) if shard[0] == path)
        return f"row {index - self.bounds[first]} of {path}"

    def _scan(self, path: Path) -> Iterator[tuple[int, Any, int, list[Any]]]:
        """Yield each shard's position, schema, size and distinct labels, without reading images."""
        if path.suffix.lower() == ".parquet":
            with self._parquet.ParquetFile(path) as file:
                label = self._find_columns(file.schema_arrow, path)
                for group in range(file.num_row_groups):
                    values = file.read_row_group(group, [label])[label].unique().to_pylist() if label else []
                    yield group, None, file.metadata.row_group(group).num_rows, values
            return
        with self._arrow.OSFile(str(path)) as file:
            file.seek(len(ARROW_FILE_MAGIC) if file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC else 0)
            schema, offset = self._arrow.ipc.read_schema(self._arrow.ipc.read_message(file)), file.tell()
        label = self._find_columns(schema, path)
        while True:
            try:
                batch, end = self._read_batch(path, offset, schema)
            except EOFError:
                return
            yield offset, schema, batch.num_rows, batch[label].unique().to_pylist() if label else []
            offset = end

    def _read_batch(self, path: Path, offset: int, schema: Any) -> tuple[Any, int]:
        """Return the batch at `offset` and its end. Each batch has its own memory map, so its pages go with it."""
        with self._arrow.memory_map(str(path)) as file:
            file.seek(offset)
            return self._arrow.ipc.read_record_batch(self._arrow.ipc.read_message(file), schema), file.tell()

    def _find_columns(self, schema: Any, path: Path) -> str | None:
        """Choose the image, label and text columns, and return the label column's name."""
        found, features = {}, _features(schema)
        class_labels = [name for name in schema.names if features.get(name, {}).get("_type") == "ClassLabel"]
        structs = [field for field in schema if self._arrow.types.is_struct(field.type)]
        by_type: dict[str, list[str]] = {
            "image": [],
            "label": class_labels,
            "text": [each.name for each in structs if choose_column(each.type.names, "text", DatasetParams())],
        }
        for role in USUAL_COLUMNS:
            wanted = getattr(self._wanted, f"{role}_column")
            name = choose_column(schema.names, role, self._wanted)
            if name is None and not wanted and len(by_type[role]) == 1:
                name = by_type[role][0]
            if name is None and (wanted or role == "image"):
                raise UserError(
                    f"{path} has no column '{wanted or role}'. Its columns are {', '.join(schema.names)}. "
                    f"Set dataset.params.{role}_column."
                )
            if name and not (role == "label" and self._arrow.types.is_nested(schema.field(name).type)):
                found[role] = name
        if self._columns and found != self._columns:
            raise UserError(f"{path} has other columns than the files before it. Put such sets in a dataset.mix.")
        names = features.get(found.get("label", ""), {}).get("names")
        names = list(map(str, names)) if isinstance(names, list) and len(set(map(str, names))) == len(names) else []
        if names and self._class_names and names != self._class_names:
            raise UserError(f"{path} has other class names than the files before it. Put such sets in a dataset.mix.")
        self._columns, self._class_names = found, names or self._class_names
        self.names_files |= "binary" not in str(schema.field(found["image"]).type).replace("<bytes: binary", "")
        account_for_columns(self.account, schema.names, dict(found))
        return found.get("label")

    def _cell(self, index: int, role: str) -> Any:
        if role not in self._columns:
            return None
        shard, row = self._locate(index)
        path, position, schema = self._shards[shard]
        try:
            table = self._group(shard) if schema is None else self._read_batch(path, position, schema)[0]
            return table[self._columns[role]][row].as_py()
        except (self._arrow.ArrowException, UnicodeDecodeError) as error:
            raise CorruptError(str(error).splitlines()[0]) from None

    def _group(self, shard: int) -> Any:
        with self._lock:
            if shard not in self._groups:
                # Keep two extra groups, since a shuffle block can begin and end in the middle of one.
                while sum(sorted(map(len, self._groups.values()))[:-2]) > self._buffer:
                    self._groups.popitem(last=False)
                path, group, _ = self._shards[shard]
                with self._parquet.ParquetFile(path) as file:
                    self._groups[shard] = file.read_row_group(group, list(self._columns.values()), use_threads=False)
            self._groups.move_to_end(shard)
            return self._groups[shard]
