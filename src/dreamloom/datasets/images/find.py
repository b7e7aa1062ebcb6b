"""Finding the files of a `dataset` config section, and detecting their format."""

import logging
import os
import posixpath
import re
from pathlib import Path

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError, import_extra, suggest
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.folders import SPLITS, folder_splits, natural_order, split_in, walk
from dreamloom.datasets.images.captions import skip_reason
from dreamloom.datasets.images.decode import SUFFIXES, reason_of
from dreamloom.datasets.images.folder import FolderSource
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.shards import ShardSource
from dreamloom.datasets.images.source import OTHER_SPLITS, ImageSource
from dreamloom.datasets.images.tables import TableSource, is_metadata_table, listed_tables

logger = logging.getLogger(__name__)

ALL_SPLITS = "all"
TABLES = (".arrow", ".parquet")
TYPE_SUFFIXES = {"hf": TABLES, "wds": (".tar",), "folder": SUFFIXES}
_BOOKKEEPING = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-.*\.arrow")
PICTURES_PER_SHARD = 20


class NoImages(UserError):
    pass


class SplitError(UserError):
    """The split that a config asks for is not there, or it is unclear which files it has."""


def cache_folder(config: DatasetConfig) -> Path:
    base = config.shared_tmpdir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "dreamloom"


def open_source(config: DatasetConfig, key: str, cache: Path) -> ImageSource:
    if not config.data_dir:
        raise UserError(f"{key}.data_dir is not set. Give a folder of pictures, such as {key}.data_dir=photos.")
    root = Path(config.data_dir).expanduser()
    if config.splits and config.split != "train":
        raise UserError(f"{key}.split and {key}.splits are both set. Keep one of them.")
    if not root.exists():
        return _from_hub(config, key)
    single_file = root.is_file()
    root, all_names = (root.parent, [root.name]) if single_file else (root, _names_below(root))
    bases = [_subfolder(root, name, key) for name in (*(config.splits or ()), *(config.subsets or ()))]
    prefixes = tuple(f"{base}/" for base in bases if base)
    names = [name for name in all_names if not bases or name.startswith(prefixes) or ("" in bases and "/" not in name)]
    kind = _detect_format(root, names, config, key)
    files = sorted(_with_suffix(names, TYPE_SUFFIXES[kind]), key=natural_order)
    split = ALL_SPLITS if config.split == "train" and (bases or single_file) else config.split
    if (navigates := config.target == config.condition_type == "nwm") and kind != "hf":
        raise UserError(f"{key}.data_dir: RAEv2's navigation data is Arrow or Parquet, and {root} has neither.")
    if kind == "folder":
        return _open_folder(root, files, all_names, bases or [""], split, config, key)
    if config.params.image_column and kind == "wds":
        raise UserError(f"{key}.params.image_column is set, and tar shards have no columns. Remove the key.")
    files = listed_tables(root, files) if kind == "hf" and not single_file else files
    chosen = _files_of_split({name: _split_of(root, name, split) for name in files}, split, root, key)
    table = TableSource(root, chosen, config.params, config.shuffle_buffer) if kind == "hf" else None
    if navigates and table is not None:
        return NavigationSource(table, config.params)
    source = ShardSource(root, chosen, cache, config.params) if table is None else table
    for name in sorted(set(all_names) - set(chosen), key=natural_order):
        if kind == "hf" and _BOOKKEEPING.fullmatch(Path(name).name):
            source.unselected.skip("files", "bookkeeping of a saved data set", name)
        elif name.lower().endswith(TYPE_SUFFIXES[kind]):
            source.unselected.skip("files", OTHER_SPLITS, name)
        elif table and table.names_files and name.lower().endswith(SUFFIXES):
            source.account.use("files", "pictures, where a row names them")
        else:
            source.account.skip_file(root / name, skip_reason(name))
    return source


def _detect_format(root: Path, names: list[str], config: DatasetConfig, key: str) -> str:
    """Return `config.type`, or else the format that the files have. Refuses a folder without files of that format."""
    files = {kind: _with_suffix(names, suffixes) for kind, suffixes in TYPE_SUFFIXES.items()}
    present = [kind for kind in files if files[kind]]
    # An archive or a table of metadata may lie beside many images, and a few images beside the shards of a set.
    if len(files["folder"]) > PICTURES_PER_SHARD * (len(files["hf"]) + len(files["wds"])):
        present.reverse()
    if present[1:] and present[0] == "hf" and is_metadata_table(root / files["hf"][0], config.params.image_column):
        present.append(present.pop(0))
    if present and config.type in (None, *present):
        return config.type or present[0]
    sought = ", ".join(TYPE_SUFFIXES[config.type]) if config.type else "pictures, tar shards, Arrow or Parquet"
    account = Inventory()
    for name in names:
        account.skip_file(root / name, skip_reason(name))
    found = f" It has {account.describe_skipped()}." if names else ""
    raise NoImages(f"{key}.data_dir: {config.data_dir} holds no files to read ({sought}).{found}")


def _names_below(root: Path) -> list[str]:
    folders = ((folder.relative_to(root).as_posix(), files) for folder, files, _ in walk(root))
    return [f"{folder}/{name}".removeprefix("./") for folder, files in folders for name in files]


def _with_suffix(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _subfolder(root: Path, name: str, key: str) -> str:
    if (root / name).is_dir():
        return Path(name).as_posix().removeprefix(".")
    if name == "root":
        return ""
    advice = suggest(name, [entry.name for entry in root.iterdir() if entry.is_dir()])
    raise UserError(f"{key}.splits and subsets name subfolders, and {root} has no '{name}'.{advice}")


def _files_of_split(splits: dict[str, str], split: str, root: Path, key: str) -> list[str]:
    """Return the files of one split. If all are of a single split, that is the training set whatever its name."""
    wanted, found = SPLITS.get(split.lower(), split), sorted(set(splits.values()))
    if wanted == ALL_SPLITS or (wanted == "train" and len(found) == 1):
        return list(splits)
    if wanted not in found:
        raise SplitError(f"{key}.split: {root} has no split '{split}'. It has: {', '.join(filter(None, found))}.")
    return [name for name in splits if splits[name] == wanted]


def _open_folder(
    root: Path, files: list[str], all_names: list[str], bases: list[str], split: str, config: DatasetConfig, key: str
) -> FolderSource:
    """Open one split of a folder of images: by the subfolders that are splits, or else by what its tables say."""
    marked = {} if split == ALL_SPLITS else _split_folders(files, split)
    if not marked:
        whole = FolderSource(root, files, all_names, bases, config.params)
        chosen = _files_of_split({name: whole.splits.get(name, "train") for name in files}, split, root, key)
        return whole if chosen == files else FolderSource(root, chosen, all_names, bases, config.params)
    depth, rest = next(iter(marked)).count("/") + 1, "" if "train" in marked.values() else "train"
    parents = {name: "/".join(name.split("/")[:depth]) for name in files}
    chosen = _files_of_split({name: marked.get(parents[name], rest) for name in files}, split, root, key)
    if split == "train" and (unmarked := [name for name in files if parents[name] not in marked]):
        shown, flat = ", ".join(sorted(marked)[:5]), not any(name.count("/") > depth for name in files)
        if rest and flat and any(name.count("/") == depth for name in unmarked):  # as `valid` beside `invalid`
            raise SplitError(
                f"In {root}, {shown} may be a class or a split. For a class, set {key}.split=all. For a split, move "
                "the other folders into one called train."
            )
        message = "%s are read as splits, and %s lies in none. If they are classes, set %s.split=all."
        logger.warning(message, shown, root / unmarked[0], key)
    own = sorted(marked.keys() & {parents[name] for name in chosen})
    above = len(set(map(posixpath.dirname, own))) != 1  # as in `cat/train`, where the classes lie above the splits
    return FolderSource(root, chosen, all_names, bases if above else own, config.params)


def _split_folders(files: list[str], wanted: str) -> dict[str, str]:
    """Return the split of each outermost folder that is one. Deeper ones, as in `val/train`, are classes."""
    leaves = set(map(posixpath.dirname, files))
    folders = {each.as_posix() for leaf in leaves for each in (Path(leaf), *Path(leaf).parents)} - {"."}
    splits = folder_splits(folders) | ({wanted: wanted} if wanted in folders and wanted.lower() not in SPLITS else {})
    depth = min((name.count("/") for name in folders if splits[name]), default=0)
    marked = {name: split for name, split in splits.items() if split and name.count("/") == depth}
    # `train` can also be a class, beside `truck`. As the only split it is at the top, and alone or with subfolders.
    is_class = depth or (not leaves - {""} <= set(marked) and not any(posixpath.dirname(f) in marked for f in folders))
    return {} if set(marked.values()) == {"train"} and is_class else marked


def _split_of(root: Path, name: str, wanted: str) -> str:
    """Return the split of a shard or a table. One of another name than the usual ones is found only if `wanted`."""
    top, slash, _ = name.partition("/")
    if slash and (root / "dataset_dict.json").is_file():  # Then each folder is a split, whatever its name.
        return SPLITS.get(top.lower(), top)
    unusual = wanted.lower() not in SPLITS and re.search(rf"(^|/){re.escape(wanted)}[-/.]", name)
    return wanted if unusual else split_in(name)


def _from_hub(config: DatasetConfig, key: str) -> ImageSource:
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
            raise UserError(
                f"{key}.data_dir: '{name}' is no folder, and fetching it failed: {reason_of(error)}."
            ) from None
        for split in config.splits or [config.split]:
            matching = [each for each in loaded if SPLITS.get(each, each) == SPLITS.get(split, split)]
            if not matching:
                raise SplitError(f"{key}.split: {name} has no split '{split}'. It has: {', '.join(loaded)}.")
            files += [Path(entry["filename"]) for entry in loaded[matching[0]].cache_files]
    root = Path(os.path.commonpath([file.parent for file in files]))
    names = [file.relative_to(root).as_posix() for file in files]
    return TableSource(root, names, config.params, config.shuffle_buffer)
