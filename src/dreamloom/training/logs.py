"""Metrics, written as JSON Lines and for TensorBoard."""

import io
import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dreamloom.core.files import set_aside_path

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
EVENTS = Path("tensorboard", "events.out.tfevents.dreamloom")

Callback = Callable[[dict[str, Any]], object]


class MetricsLog:
    """Appends metrics to both files synchronously, without a writer thread. Resuming can therefore truncate them to
    their size at the checkpoint, so no step is logged twice, and a full disk raises an ordinary error.

    A damaged line stays in the file, and readers skip it. `callback` gets each row, and sets `stop` by returning True.
    """

    def __init__(
        self,
        run: Path,
        writes: bool = True,
        on_write: Callable[[str, int, Mapping[str, float]], None] | None = None,
        callback: Callback | None = None,
    ) -> None:
        self._run = run
        self._files = {"lines": run / METRICS, "events": run / EVENTS} if writes else {}
        self._on_write, self._callback, self.stop = on_write, callback if writes else None, False
        for path in self._files.values():
            path.parent.mkdir(exist_ok=True)
            path.touch()

    def write(self, task: str, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        line = json.dumps({"task": task, "step": step, **finite}) + "\n"
        for name, path in self._files.items():
            with path.open("ab") as file:
                file.write(line.encode() if name == "lines" else _record(task, step, values))
        if self._on_write:
            self._on_write(task, step, values)
        if self._callback and not self.stop:
            import torch  # Reports read the logs without it.

            with torch.random.fork_rng([]):  # What it draws must not change training.
                answer = self._callback({"task": task, "step": step, **values})
            self.stop = answer is True or answer is np.True_

    def state_dict(self) -> dict[str, Any]:
        return {name: path.stat().st_size for name, path in self._files.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep the entries that lie wholly within each file's size at the checkpoint."""
        for name, path in self._files.items():
            end = _end_of_entries(name, path.read_bytes()[: state[name]])
            if end < state[name]:
                logger.warning("%s no longer holds all that it did at the checkpoint.", path)
            os.truncate(path, end)

    def start_over(self) -> None:
        """Set aside what an earlier attempt logged. For a run without a checkpoint, which logs those steps again."""
        for name, path in self._files.items():
            if path.stat().st_size:
                kept = path.rename(set_aside_path(self._run, METRICS if name == "lines" else "events.bin"))
                path.touch()
                logger.warning("There is no checkpoint, so %s starts over. It was moved to %s", path, kept)


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Return a line's task, step and values, or None if it is damaged."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(row, dict) and isinstance(row.get("task"), str) and type(row.get("step")) is int):
        return None
    values = [value for name, value in row.items() if name != "task" and value is not None]
    return row if all(isinstance(value, int | float) and abs(value) < math.inf for value in values) else None


def _record(task: str, step: int, values: Mapping[str, float]) -> bytes:
    scalars = [Summary.Value(tag=f"{task}/{name}", simple_value=value) for name, value in values.items()]
    record = io.BytesIO()
    event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def _end_of_entries(name: str, content: bytes) -> int:
    """Return where the last complete line or TFRecord ends. A record is an 8-byte length, a CRC, its data and a CRC."""
    if name == "lines":
        return content.rfind(b"\n") + 1
    end = 0
    while (following := end + 16 + int.from_bytes(content[end : end + 8], "little")) <= len(content):
        end = following
    return end
