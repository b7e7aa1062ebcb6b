"""Deciding whether a folder or a file may be written. dreamloom overwrites and deletes only what it made."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from dreamloom.core.errors import NO_ROOM, UserError
from dreamloom.core.files import PARTIAL_PREFIX, record_path, set_aside_path, write_text

logger = logging.getLogger(__name__)

LOCK_FILE, STAGING = ".lock", PARTIAL_PREFIX + "staging"
FILE_BROWSER_FILES = (".DS_Store", "._.DS_Store", "Thumbs.db", "desktop.ini")
RUN_DATA = ("checkpoints", "episodes", "heldout", "tensorboard")
SIGNATURE_BYTES = 2**22
# What our files of these names contain, in every release. Users have files with the same names.
# The forms that end in \Z are files that were cut short.
SIGNATURES = {
    "*.yaml": rb"(?m)^format_version: \d+\s.*^recipe: ",
    "*.[hH][tT][mM]*": " · dreamloom</title>".encode(),
    "*.csv": rb"\A.{0,4}step.{1,3}dataset",
    "import.json": rb'\A(?=.*"format": )(?=.*"finished": )(?=.*"skipped": )',
    "scores.json": rb'"train_seconds"|\A\{.*[^}\s]\s*\Z',
    "metrics.jsonl": rb'\{"task": |\A\{.{0,8}\Z',
    "skipped.json": rb'\A\{\s+"[^\n]*": "',
    "transcripts.jsonl": rb'"agent": "(no_)?memory"',
    "results.json": rb'\A(?=.*"runs": )(?=.*"(off_protocol|baselines)": )|\A\{\s+"metric": .*"points": ',
    "table.md": rb"\| (Game|Task|By seed) \|",
}


def has_signature(file: Path) -> bool:
    """Return whether the file's content shows that dreamloom wrote it."""
    if not (file.is_file() and (signature := _signature(file))):
        return False
    with file.open("rb") as opened:
        return bool(re.search(signature, opened.read(SIGNATURE_BYTES), re.DOTALL))


def is_run(folder: Path) -> bool:
    """Return whether the folder is a run, even one that has lost its config.yaml. An export is not."""
    checkpoints = folder / "checkpoints"
    has_checkpoints = any(checkpoints.glob(f"{'[0-9]' * 6}.safetensors"))
    has_log = (folder / "metrics.jsonl").exists()
    if not has_signature(folder / "config.yaml"):
        return has_checkpoints and has_log
    just_begun = checkpoints.is_dir() and not any(checkpoints.iterdir())
    return has_checkpoints or has_log or just_begun or (folder / "episodes" / "store.json").exists()


class Output(NamedTuple):
    """A kind of folder or file that a command writes."""

    name: str
    entries: tuple[str, ...] = ()  # the paths that are written within the folder; a folder's ends in a slash
    is_earlier: Callable[[Path], bool] | None = None  # whether a folder holds such an output, which is then continued
    shared: bool = False  # It may lie among other files, and is not locked.


_STORE = ("store.json", "index.jsonl", "data.bin", "set-aside/")
_STORE_MARKS = ("store.json", ".store.crc32")
_SCORES = ("scores.json", "skipped.json", "transcripts.jsonl")
_RUN = (
    *("metrics.jsonl", "report.html", "checkpoints/", "heldout/", "media/", "set-aside/", "wandb/"),
    "tensorboard/events.out.tfevents.dreamloom",
    *(f"episodes/{name}" for name in (*_STORE, "latents/", "latents/*.f32")),
    *(f"eval/{name}" for name in (*_SCORES, "ema.csv", "raw.csv")),
)
RUN = Output("run", _RUN, is_run)
STORE = Output("episode store", _STORE, lambda folder: any((folder / name).exists() for name in _STORE_MARKS))
IMPORT = Output("import", _STORE, lambda folder: has_signature(folder / "import.json"))
SCORES = Output("scores", _SCORES, shared=True)
FILE = Output("file", shared=True)  # one file, or a folder that gets new numbered files
NEW = Output("new folder")  # Its files appear only once all of them are written.


def check_output(path: Path, output: Output, option: str = "--out") -> None:
    """Raise `UserError` unless `output` may be written at `path`, which `option` set. Changes nothing."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not nearest.exists():
        raise UserError(f"{nearest} is a link to nothing. Give {option} another path.")
    resolved = path.resolve()
    for folder in (resolved, *resolved.parents):
        if (output is IMPORT or any(resolved.is_relative_to(folder / name) for name in RUN_DATA)) and is_run(folder):
            raise UserError(f"{path} lies within the run {folder}. Give {option} a path outside it.")
    if output is FILE and path.is_file():
        if path.is_symlink() or not (has_signature(path) or record_path("written", path).exists()):
            raise UserError(f"{path} exists, and is not a file as dreamloom wrote it. Give {option} a new name.")
        nearest = path.parent
    if not nearest.is_dir():
        raise UserError(f"Cannot write to {path}: {nearest} is a file. Give {option} a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {path}: Permission denied. Give {option} a folder that you can write to.")
    is_earlier = output.is_earlier is not None and output.is_earlier(path)
    if not (output.shared or is_earlier) and (other := _other_file(path)):
        found = f"other files and no {output.name}" if output.is_earlier else "files already"
        raise UserError(f"{path} holds {found}, such as {other}. Give {option} a new or an empty folder.")
    for entry, problem in _obstacles(path, output):
        raise UserError(f"dreamloom would write to {entry}, which {problem}. Move it away, or change {option}.")


def check_eval_dir(folder: str | None, run: Path) -> None:
    """Check `eval.eval_dir`, if it is set, before the evaluation. Its tables are named after the run."""
    if folder:
        tables = (f"{run.resolve().name}_{weights}.csv" for weights in ("ema", "raw"))
        check_output(Path(folder).expanduser(), SCORES._replace(entries=(*_SCORES, *tables)), "eval.eval_dir")


@contextmanager
def writing(path: Path, output: Output, option: str = "--out") -> Iterator[Path]:
    """Check and lock `path`, remove what a killed command left there, and yield the path to write to.

    Enter it before the work starts. A write error becomes a `UserError`. Folders that stay empty are removed again.
    """
    with explaining_failures(path, option), ExitStack() as stack:
        check_output(path, output, option)
        folder = path.parent if output is FILE else path
        for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
            missing.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, missing)
        if not output.shared:
            stack.enter_context(_locked(path, option))
            shutil.rmtree(path / STAGING, ignore_errors=True)
            for partial in filter(Path.is_file, path.glob(f"{PARTIAL_PREFIX}*")):
                partial.unlink()
        yield stack.enter_context(_staged(path)) if output is NEW else path
        if output is FILE and not _signature(path):
            _record_as_ours(path)


@contextmanager
def replacing(files: Sequence[Path], run: Path) -> Iterator[None]:
    """Let the block write these files of a run, which have no signature. One that may be the user's is set aside."""
    for file in files:
        if file.is_symlink() or (file.exists() and not (file.is_file() and record_path("written", file).exists())):
            logger.info("The earlier %s is kept as %s", file, file.rename(set_aside_path(run, file.name)))
    yield
    for file in files:
        _record_as_ours(file)


@contextmanager
def explaining_failures(path: Path, option: str = "--out") -> Iterator[None]:
    """Turn a full disk, or an error about the folder itself, into `UserError`. Other errors propagate."""
    try:
        yield
    except OSError as error:
        culprit = Path(error.filename).absolute() if isinstance(error.filename, str | Path) else None
        if error.errno in NO_ROOM:
            advice = f"Free some space and run the same command with the same {option}. What was saved is kept."
        elif culprit and (culprit.is_relative_to(path.absolute()) or path.absolute().is_relative_to(culprit)):
            advice = f"Give {option} a folder that you can write to."
        else:
            raise
        raise UserError(f"Cannot write to {path}: {error.strerror}. {advice}") from None


def _other_file(folder: Path) -> Path | None:
    """Return a file or link in the folder that is no leftover of a command or of a file browser."""
    for entry in folder.rglob("*"):
        name = entry.relative_to(folder)
        if PARTIAL_PREFIX in str(name) or entry.name in FILE_BROWSER_FILES:
            continue
        if entry.is_symlink() or (entry.is_file() and (entry.stat().st_size or str(name) not in (LOCK_FILE, *_STORE))):
            return name
    return None


def _obstacles(folder: Path, output: Output) -> Iterator[tuple[Path, str]]:
    """Yield each link or foreign file that stands where the output would be written, with what is wrong with it."""
    for name in output.entries if output.shared else (LOCK_FILE, *output.entries):
        for entry in folder.glob(name) if "*" in name else [folder / name]:
            parents = [each for each in entry.parents if folder in each.parents]
            for each in (*reversed(parents), entry):
                if each.is_symlink():
                    yield each, "is a link"
                elif each.exists() and each.is_dir() != (each != entry or name.endswith("/")):
                    yield each, "it did not make"
            must_match = name == LOCK_FILE or _signature(entry)
            if must_match and entry.is_file() and entry.stat().st_size and not has_signature(entry):
                yield entry, "it did not make, or which is damaged"


def _record_as_ours(file: Path) -> None:
    with suppress(OSError):  # Without a record, the file is merely never overwritten.
        write_text(record_path("written", file), "")


def _signature(file: Path) -> bytes | None:
    return next((signature for pattern, signature in SIGNATURES.items() if file.match(pattern)), None)


@contextmanager
def _locked(folder: Path, option: str) -> Iterator[None]:
    """Hold an OS file lock, which is released even if the process is killed."""
    try:
        held = filelock.FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is writing in {folder}. Wait, or use another {option}.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                (folder / LOCK_FILE).unlink()


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder`. The file by which readers know it comes last."""
    (staging := folder / STAGING).mkdir()
    try:
        yield staging
        files = filter(Path.is_file, staging.rglob("*"))
        for file in sorted(files, key=lambda file: file.name in ("config.yaml", "store.json")):
            (target := folder / file.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
