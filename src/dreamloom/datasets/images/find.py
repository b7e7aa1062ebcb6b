"""Finding the files of a `dataset` config section, and detecting their format."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError, suggest
from dreamloom.core.imports import import_extra
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.folders import SPLITS, folder_splits, natural_order, split_in, walk
from dreamloom.datasets.images.decode import SUFFIXES
from dreamloom.datasets.images.folder import FolderSource
from dreamloom.datasets.images.metadata import passed_over
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.shards import ShardSource
from dreamloom.datasets.images.source import OTHER_SPLITS, Source
from dreamloom.datasets.images.tables import TableSource, is_metadata_table, without_by_products

logger = logging.getLogger(__name__)

ALL_SPLITS = "all"
TABLES = (".arrow", ".parquet")
TYPE_SUFFIXES = {"hf": TABLES, "wds": (".tar",), "folder": SUFFIXES}
_BOOKKEEPING = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-.*\.arrow")
PICTURES_PER_SHARD = 20


class NoPictures(UserError):
    pass


class NoSuchSplit(UserError):
    pass


def cache_folder(config: DatasetConfig) -> Path:
    base = config.shared_tmpdir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "dreamloom"


def open_source(config: DatasetConfig, key: str, cache: Path) -> Source:
    if not config.data_dir:
        raise UserError(f"{key}.data_dir is not set. Give a folder of pictures, such as {key}.data_dir=photos.")
    root = Path(config.data_dir).expanduser()
    if config.splits and config.split != "train":
        raise UserError(f"{key}.split and {key}.splits are both set. Keep one of them.")
    if not root.exists():
        return _from_hub(config, key)
    single_file = root.is_file()
    root, all_names = (root.parent, [root.name]) if single_file else (root, list(_names_below(root)))
    names = all_names
    bases = [_subfolder(root, name, key) for name in (*(config.splits or ()), *(config.subsets or ()))]
    if bases:
        prefixes = tuple(f"{base}/" for base in bases if base)
        names = [name for name in names if name.startswith(prefixes) or ("" in bases and "/" not in name)]
    present = [kind for kind, suffixes in TYPE_SUFFIXES.items() if _with_suffix(names, suffixes)]
    # An archive or a table of metadata may lie beside many pictures, and a few pictures beside the shards of a set.
    if len(_with_suffix(names, SUFFIXES)) > PICTURES_PER_SHARD * len(_with_suffix(names, (*TABLES, ".tar"))):
        present.reverse()
    tables = _with_suffix(names, TABLES)
    if present[1:] and present[0] == "hf" and is_metadata_table(root / tables[0], config.params.image_column):
        present.append(present.pop(0))
    kind = config.type or (present[0] if present else "")
    if kind not in present:
        packed = " Unpack compressed shards with gunzip first." if _with_suffix(names, (".tar.gz", ".tgz")) else ""
        sought = ", ".join(TYPE_SUFFIXES[kind]) if kind else "pictures, tar shards, Arrow or Parquet"
        account = Inventory()
        for name in names:
            account.skip_file(root / name, passed_over(name))
        found = f" It has {account.describe_skipped()}." if names else ""
        raise NoPictures(f"{key}.data_dir: {config.data_dir} holds no files to read ({sought}).{packed}{found}")
    files = sorted(_with_suffix(names, TYPE_SUFFIXES[kind]), key=natural_order)
    if kind == "hf" and not single_file:
        files = without_by_products(root, files)
    of_any_split = {*files, *(set(_with_suffix(all_names, TYPE_SUFFIXES[kind])) - set(names))}
    if config.params.image_column and kind == "wds":
        raise UserError(f"{key}.params.image_column is set, and tar shards have no columns. Remove the key.")
    if config.split != "train" or not (bases or single_file):
        files, chosen_bases = _choose_split(root, files, config.split, kind, key)
        bases = chosen_bases or bases
    if config.target == config.condition_type == "nwm":
        if kind != "hf":
            raise UserError(f"{key}.data_dir: RAEv2's navigation data is Arrow or Parquet, and {root} has neither.")
        return NavigationSource(TableSource(root, files, config.params, config.shuffle_buffer), config.params)
    if kind == "folder":
        return FolderSource(root, files, all_names, bases or [""], config.params)
    if kind == "wds":
        source: Source = ShardSource(root, files, cache, config.params)
    else:
        source = TableSource(root, files, config.params, config.shuffle_buffer)
    for name in sorted(set(all_names) - set(files), key=natural_order):
        if name in of_any_split:
            source.unselected.skip("files", OTHER_SPLITS, name)
        elif kind == "hf" and _BOOKKEEPING.fullmatch(Path(name).name):
            source.unselected.skip("files", "bookkeeping of a saved data set", name)
        elif isinstance(source, TableSource) and source.names_files and name.lower().endswith(SUFFIXES):
            source.account.use("files", "pictures, where a row names them")
        else:
            source.account.skip_file(root / name, passed_over(name))
    return source


def _names_below(root: Path) -> Iterator[str]:
    for folder, files, _ in walk(root):
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        yield from (prefix + name for name in files)


def _with_suffix(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _subfolder(root: Path, name: str, key: str) -> str:
    if (root / name).is_dir():
        return Path(name).as_posix().removeprefix(".")
    if name == "root":
        return ""
    advice = suggest(name, [entry.name for entry in root.iterdir() if entry.is_dir()])
    raise UserError(f"{key}.splits and subsets name subfolders, and {root} has no '{name}'.{advice}")


def _choose_split(root: Path, files: list[str], split: str, kind: str, key: str) -> tuple[list[str], list[str]]:
    """Return the split's files and, for image folders, its class folders' parents. The default split is `train`."""
    wanted, bases = SPLITS.get(split.lower(), split), []
    if wanted == ALL_SPLITS:
        return files, bases
    if kind == "folder":
        marked = _split_folders(files, wanted)
        bases, found = [name for name in marked if marked[name] == wanted], set(marked) or {"train"}
        unmarked = [name for name in files if not name.startswith(tuple(f"{each}/" for each in marked))]
        chosen = [name for name in files if name.startswith(tuple(f"{base}/" for base in bases))]
        chosen = chosen or (unmarked if wanted == "train" else [])
        if marked and unmarked and wanted == "train":
            message = "%s are read as splits, and %s lies in none. If they are classes, set %s.split=all."
            logger.warning(message, ", ".join(sorted(marked)[:5]), root / unmarked[0], key)
        if len(set(map(posixpath.dirname, bases))) > 1:  # The classes lie above the splits, as in `cat/train`.
            bases = []
    else:
        splits = {name: _split_of(root, name, wanted) for name in files}
        chosen, found = [name for name in files if splits[name] == wanted], set(splits.values())
        # If data_dir holds a single split, train on it whatever its files are named.
        chosen = chosen or (files if len(found) == 1 and wanted == "train" else [])
    if not chosen:
        raise NoSuchSplit(f"{key}.split: {root} has no split '{split}'. It has: {', '.join(sorted(found))}.")
    return chosen, bases


def _split_folders(files: list[str], wanted: str) -> dict[str, str]:
    """Return the split of each outermost folder that is one. Deeper ones, as in `val/train`, are classes."""
    leaves = set(map(posixpath.dirname, files))
    folders = {each.as_posix() for leaf in leaves for each in (Path(leaf), *Path(leaf).parents)} - {"."}
    splits = folder_splits(folders) | ({wanted: wanted} if wanted in folders and wanted not in SPLITS else {})
    depth = min((name.count("/") for name in folders if splits[name]), default=0)
    marked = {name: split for name, split in splits.items() if split and name.count("/") == depth}
    # `train` can also be a class, beside `truck`. As the only split it is at the top, and alone or with subfolders.
    is_class = depth or (not leaves - {""} <= set(marked) and not any(posixpath.dirname(f) in marked for f in folders))
    return {} if set(marked.values()) == {"train"} and is_class else marked


def _split_of(root: Path, name: str, wanted: str) -> str:
    top, slash, _ = name.partition("/")
    if slash and (root / "dataset_dict.json").is_file():  # Then each folder is a split, whatever its name.
        return SPLITS.get(top.lower(), top)
    return wanted if wanted not in SPLITS and re.search(rf"(^|/){re.escape(wanted)}[-/.]", name) else split_in(name)


def _from_hub(config: DatasetConfig, key: str) -> Source:
    """Download a Hub data set with `datasets`, and open its cached Arrow files."""
    name = str(config.data_dir)
    if config.type != "hf":
        advice = f" For a data set on the Hugging Face Hub, set {key}.type=hf." if name.count("/") == 1 else ""
        raise UserError(f"{key}.data_dir: there is no folder {name}.{advice}")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"{key}.data_dir: there is no folder {name}, nor is that a Hub name such as ylecun/mnist.")
    datasets, files = import_extra("datasets", "images", "A data set from the Hub"), []
    for subset in config.subsets or (None,):
        try:
            loaded = datasets.load_dataset(name, subset)
        except Exception as error:  # Network, file and format errors share no base class.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise UserError(f"{key}.data_dir: '{name}' is no folder, and cannot be fetched: {reason}.") from None
        for split in config.splits or [config.split]:
            matching = [each for each in loaded if SPLITS.get(each, each) == SPLITS.get(split, split)]
            if not matching:
                raise NoSuchSplit(f"{key}.split: {name} has no split '{split}'. It has: {', '.join(loaded)}.")
            files += [Path(entry["filename"]) for entry in loaded[matching[0]].cache_files]
    root = Path(os.path.commonpath([file.parent for file in files]))
    names = [file.relative_to(root).as_posix() for file in files]
    return TableSource(root, names, config.params, config.shuffle_buffer)
