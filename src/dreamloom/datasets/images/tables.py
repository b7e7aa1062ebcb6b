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
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images.captions import USUAL_COLUMNS, account_for_columns, as_text, check_columns, choose_column
from dreamloom.datasets.images.decode import CorruptError, reason_of
from dreamloom.datasets.images.source import ImageSource, account_for_shard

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
        self.columns: dict[str, str] = {}  # the name of the image, label and text columns
        self.column_names: list[str] = []
        self._class_names: list[str] = []
        self.names_files = False  # whether rows may give a file name in place of an image
        self._shards: list[tuple[Path, int, Any]] = []  # file, row group number or batch offset, Arrow schema
        self._groups: OrderedDict[int, Any] = OrderedDict()
        self._lock = threading.Lock()
        sizes: list[int] = []
        labels: set[Any] = set()
        for name in names:
            before, damage = len(sizes), None
            try:
                for position, schema in self._scan(root / name):
                    label = self.columns.get("label")
                    table = self._read(root / name, position, schema, [label] if label else [])
                    labels.update(table[label].unique().to_pylist() if label else ())
                    self._shards.append((root / name, position, schema))
                    sizes.append(table.num_rows)
            except (self._arrow.ArrowException, OSError, UnicodeDecodeError) as error:
                damage = reason_of(error)
            self.damaged |= account_for_shard(self.account, root / name, sum(sizes[before:]), damage)
        self.bounds = np.cumsum([0, *sizes])
        parquet = {path for path, _, schema in self._shards if schema is None}
        self.random_access = sum(path.stat().st_size for path in parquet) <= MAX_PARQUET_IN_MEMORY
        self._buffer = len(self) if buffer and self.random_access else buffer
        self.account.use("rows", "samples", count=len(self))
        self.has_text = "text" in self.columns
        labels -= {None, -1} if self._class_names else {None}  # In a ClassLabel, -1 means unlabelled.
        if not all(type(label) is int for label in labels):
            self.labels = tuple(sorted(filter(None, set(map(_class_name, labels))), key=natural_order))
        elif self._class_names and labels <= set(range(len(self._class_names))):
            self.labels = tuple(self._class_names)
        else:
            self.labels, self.numbered = tuple(map(str, sorted(labels))), True

    @property
    def listing(self) -> str:
        return super().listing + self.columns.get("image", "").encode().hex()

    def picture(self, index: int) -> bytes:
        value = self.image_cell(index)
        if isinstance(value, str) and self.file(value).is_file():
            return self.file(value).read_bytes()
        if not isinstance(value, bytes):
            raise CorruptError(f"there is no file {value}" if isinstance(value, str) else "it holds no picture")
        return value

    def image_cell(self, index: int) -> Any:
        """Return a row's image as bytes, or the name of its file."""
        value = self._cell(index, "image")
        return value.get("bytes") or value.get("path") if isinstance(value, dict) else value

    def file(self, name: str) -> Path:
        """The path of an image that a row gives by file name."""
        return self.root / name

    def column(self, name: str) -> np.ndarray:
        """Read a whole column into memory."""
        cells = [cell for shard in self._shards for cell in self._read(*shard, [name])[name].to_pylist()]
        return np.fromiter(cells, object, len(cells))

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        label, text = self._cell(index, "label") if self.labels else None, self._cell(index, "text")
        if type(label) is int and self._class_names and not self.numbered:
            label = self._class_names[label] if label >= 0 else None
        return _class_name(label), as_text(text)

    def describe(self, index: int) -> str:
        path = self._shards[self._locate(index)[0]][0]
        first = next(number for number, shard in enumerate(self._shards) if shard[0] == path)
        return f"row {index - self.bounds[first]} of {path}"

    def _scan(self, path: Path) -> Iterator[tuple[int, Any]]:
        """Choose the columns, and yield the position and the Arrow schema of each of a file's shards."""
        if path.suffix.lower() == ".parquet":
            with self._parquet.ParquetFile(path) as file:
                self._find_columns(file.schema_arrow, path)
                yield from ((group, None) for group in range(file.num_row_groups))
            return
        with self._arrow.memory_map(str(path)) as file:
            file.seek(len(ARROW_FILE_MAGIC) if file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC else 0)
            messages = self._arrow.ipc.MessageReader.open_stream(file)
            schema, offset = self._arrow.ipc.read_schema(messages.read_next_message()), file.tell()
            self._find_columns(schema, path)
            for _ in messages:
                yield offset, schema
                offset = file.tell()

    def _read(self, path: Path, position: int, schema: Any, columns: list[str]) -> Any:
        """Return at least these columns of a shard. A batch has its own memory map, so that its pages go with it."""
        if schema is None:
            with self._parquet.ParquetFile(path) as file:
                return file.read_row_group(position, columns, use_threads=False)
        with self._arrow.memory_map(str(path)) as file:
            file.seek(position)
            return self._arrow.ipc.read_record_batch(self._arrow.ipc.read_message(file), schema)

    def _find_columns(self, schema: Any, path: Path) -> None:
        """Choose the image, label and text columns: by name, or else the only column of a fitting type."""
        check_columns(schema.names, self._wanted, path, needs_image=True)
        found, features = {}, _features(schema)
        structs = [field for field in schema if self._arrow.types.is_struct(field.type)]
        by_type: dict[str, list[str]] = {
            "image": [],
            "label": [name for name in schema.names if features.get(name, {}).get("_type") == "ClassLabel"],
            "text": [each.name for each in structs if choose_column(each.type.names, "text", DatasetParams())],
        }
        for role in USUAL_COLUMNS:
            name = choose_column(schema.names, role, self._wanted) or (len(by_type[role]) == 1 and by_type[role][0])
            if name and not (role == "label" and self._arrow.types.is_nested(schema.field(name).type)):
                found[role] = name
        if self.columns and found != self.columns:
            raise UserError(f"{path} has other columns than the files before it. Put such sets in a dataset.mix.")
        names = features.get(found.get("label", ""), {}).get("names")
        names = list(map(str, names)) if isinstance(names, list) and len(set(map(str, names))) == len(names) else []
        if names and self._class_names and names != self._class_names:
            raise UserError(f"{path} has other class names than the files before it. Put such sets in a dataset.mix.")
        self.columns, self.column_names, self._class_names = found, schema.names, names or self._class_names
        self.names_files |= "binary" not in str(schema.field(found["image"]).type).replace("<bytes: binary", "")
        account_for_columns(self.account, schema.names, found)

    def _cell(self, index: int, role: str) -> Any:
        if role not in self.columns:
            return None
        shard, row = self._locate(index)
        try:
            table = self._group(shard) if self._shards[shard][2] is None else self._read(*self._shards[shard], [])
            return table[self.columns[role]][row].as_py()
        except (self._arrow.ArrowException, UnicodeDecodeError) as error:
            raise CorruptError(reason_of(error)) from None

    def _group(self, shard: int) -> Any:
        with self._lock:
            if shard not in self._groups:
                # Keep two extra groups, since a shuffle block can begin and end in the middle of one.
                while sum(sorted(map(len, self._groups.values()))[:-2]) > self._buffer:
                    self._groups.popitem(last=False)
                self._groups[shard] = self._read(*self._shards[shard], list(self.columns.values()))
            self._groups.move_to_end(shard)
            return self._groups[shard]
