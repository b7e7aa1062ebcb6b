"""Sending a run's metrics, scores and pictures to Weights & Biases."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dreamloom.config.layers import as_layer
from dreamloom.config.schema import Config
from dreamloom.config.sharing import shareable
from dreamloom.core.errors import UserError, import_extra
from dreamloom.core.files import write_text

# By default W&B sends the host's name, the command line, paths, the git state, packages, code and system metrics.
COLLECT_NOTHING = {
    **dict.fromkeys(
        ("x_disable_meta", "x_disable_stats", "x_disable_machine_info", "disable_git", "disable_code"), True
    ),
    **dict.fromkeys(("x_save_requirements", "save_code"), False),
    "console": "off",
    "host": "",
}


def import_wandb() -> Any:
    return import_extra("wandb", "wandb", "wandb.enabled")


class Tracker:
    """Logs to a W&B run. Each task has its own step axis, since tasks count different things."""

    def __init__(self, remote: Any) -> None:
        self._remote = remote
        self._tasks: set[str] = set()

    def write(self, task: str, step: int, values: Mapping[str, float]) -> None:
        if task not in self._tasks:
            self._tasks.add(task)
            self._remote.define_metric(f"{task}/*", step_metric=f"{task}/step")
        self._remote.log({f"{task}/{name}": value for name, value in {"step": step, **values}.items()})

    def conclude(self, scores: Mapping[str, Any], files: Sequence[Path]) -> None:
        wandb = import_wandb()
        self._remote.summary.update({name: value for name, value in scores.items() if isinstance(value, int | float)})
        pictures = {file.stem: wandb.Image(str(file)) for file in files if file.suffix == ".png"}
        videos = {f"{file.stem}_video": wandb.Video(str(file), format="mp4") for file in files if file.suffix == ".mp4"}
        self._remote.log(pictures | videos)


@contextmanager
def tracking(config: Config, run: Path) -> Iterator[Tracker]:
    """Open a W&B run beside any that the caller has open. Its files, and the id to resume, are in `run/wandb`."""
    wandb, settings, id_file = import_wandb(), config.wandb, run / "wandb" / "id"
    if not id_file.exists():
        write_text(id_file, secrets.token_hex(6))
    try:
        remote = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or run.resolve().name,
            mode=settings.mode,
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",
            dir=run,
            config=as_layer(shareable(config)),
            settings=wandb.Settings(quiet=True, **COLLECT_NOTHING),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases cannot start: {str(error).rstrip('.')}. Run 'wandb login', or set wandb.mode=offline."
        ) from None
    with remote:
        yield Tracker(remote)
