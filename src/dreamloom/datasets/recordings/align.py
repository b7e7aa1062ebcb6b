"""Resampling cameras and action tables of different rates onto one sequence of frames."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dreamloom.data.split import short_hash
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.recordings.action_tables import ActionTable
from dreamloom.datasets.recordings.recording import ReaderContext, Recording
from dreamloom.datasets.recordings.video import Timeline

MAX_ACTIONS_PER_STEP = 8
MISMATCH = 0.1  # the largest relative difference between two durations that still match
LAST_ACTIONS = "actions at or after the last frame, whose rewards are kept"


def from_rows(
    table: ActionTable, frames: int, rate: float | None, context: ReaderContext
) -> tuple[Recording, np.ndarray]:
    """Return an episode whose table has a row for each frame, and the frames that it keeps. It has no cameras yet.

    The last frame may lack its action. The episode is resampled to `dataset.params.fps` if it has a `rate`.
    """
    lengths = {name: len(values) for name, values in table.state.items()}
    rewards = table.rows if table.rewards is None else len(table.rewards)
    if set(lengths.values()) - {frames} or (table.rows and {frames - table.rows, frames - rewards} - {0, 1}):
        counts = {"frames": frames, **lengths, "actions": table.rows, "rewards": rewards}
        listed = ", ".join(f"{name} {count}" for name, count in counts.items())
        raise Unreadable(table.path, f"its arrays have different numbers of rows: {listed}")
    fps = rate and min(context.params.fps or rate, rate)
    times = _even_times(table.path, (frames - 0.5) / (rate or 1), fps)
    chosen = (times * (rate or 1)).round().astype(int).clip(max=frames - 1)
    recording = _steps(table, np.arange(table.rows) / (rate or 1), times, fps, context)
    recording.state = {name: values[chosen] for name, values in table.state.items()}
    return recording, chosen


def from_videos(files: Mapping[str, Path], table: ActionTable, context: ReaderContext, part: int = 0) -> Recording:
    """Return an episode resampled to a constant rate: `dataset.params.fps`, or else that of the slowest camera.

    `part` selects one of `table.episodes`.
    """
    timelines = {
        name: each for name, path in files.items() if context.wants(name) and (each := context.timeline(name, path))
    }
    if not timelines:
        reason = f"its cameras ({', '.join(files)}) are missing, hold depth, or are not in dataset.params.cameras"
        raise Unreadable(next(iter(files.values()), table.path), reason)
    shortest, longest = (pick(timelines.values(), key=lambda each: each.times[-1]) for pick in (min, max))
    slowest = min(timelines.values(), key=lambda each: each.fps)
    seconds, fps = shortest.times[-1], context.params.fps or slowest.fps
    if not lengths_match(timelines.values()):
        reason = f"it lasts {seconds:.1f} s, and {longest.path.name} of the same episode {longest.times[-1]:.1f} s"
        raise Unreadable(shortest.path, f"{reason}. If each file is an episode, set dataset.params.episodes=files")
    row_times, rows, bounds = np.zeros(0), table.episodes[part], np.array([-np.inf, np.inf])
    if table.rows:
        row_times = _row_times(table, table.rows, slowest, context)
        edges = np.r_[-np.inf, row_times[1:], np.inf][[rows.start, rows.stop]]
        bounds = edges - 0.49 * min(_period(row_times, np.inf), 1 / slowest.fps)
    times = _even_times(shortest.path, seconds + 0.5 / max(slowest.fps, fps), fps, bounds)
    recording = _steps(table.select(rows), row_times[rows], times, fps, context)
    for name, each in timelines.items():
        span = slice(*each.times.searchsorted(bounds))
        recording.cameras[name] = context.videos.camera(name, each, each.nearest(times), span)
    for name, values in table.state.items():
        recording.state[name] = values[_latest_rows(_row_times(table, len(values), slowest, context), times)]
    return recording


def lengths_match(timelines: Collection[Timeline]) -> bool:
    seconds = [each.times[-1] for each in timelines]
    return bool(np.ptp(seconds) <= max(MISMATCH * min(seconds), 2.5 / min(each.fps for each in timelines)))


def _even_times(path: Path, seconds: float, fps: float | None, bounds: ArrayLike = (0, np.inf)) -> np.ndarray:
    times = np.arange(int(seconds * (fps or 1)) + 1) / (fps or 1)
    times = times[slice(*times.searchsorted(bounds))]
    if len(times) < 2:
        raise Unreadable(path, "it is too short for two frames" + (f" at {fps:g} fps" if fps else ""))
    return times


def _steps(
    table: ActionTable, row_times: np.ndarray, times: np.ndarray, fps: float | None, context: ReaderContext
) -> Recording:
    """Return an episode with the actions and rewards of the steps between the frames at `times`.

    Several actions within one step are concatenated, and its rewards are summed. A reward from after the last frame
    is added to the last step, so the return is unchanged.
    """
    recording = Recording(len(times), fps, terminated=table.terminated, text=table.text)
    if not len(row_times):
        return recording
    period, row_period = times[1] - times[0], _period(row_times, times[1] - times[0])
    count = recording.actions_per_step = int(np.clip(round(period / row_period), 1, MAX_ACTIONS_PER_STEP))
    rows = _latest_rows(row_times, times[:-1, None] + period * np.arange(count) / count, period / count)
    recording.actions = {name: values[rows].reshape(len(rows), -1) for name, values in table.actions.items()}
    used, late = len(np.unique(rows)), int((row_times[rows.max() + 1 :] > times[-1] - period / count / 2).sum())
    context.account.use("rows", "steps", count=used)
    context.account.skip("rows", LAST_ACTIONS, count=late)
    between = len(row_times) - used - late
    context.account.skip("rows", "actions between those sampled, whose rewards are kept", count=between)
    if table.rewards is not None:
        rewards = table.rewards[: len(row_times)]
        step = np.searchsorted(times, row_times[: len(rewards)] + 0.49 * min(period, row_period), "right") - 1
        recording.rewards = np.bincount(step.clip(0, len(rows) - 1), rewards, len(rows))
    columns = (*table.actions.values(), *table.state.values())
    recording.digest = short_hash(*sorted(each.tobytes() for each in columns)).encode()
    return recording


def _latest_rows(row_times: np.ndarray, times: np.ndarray, period: float = np.inf) -> np.ndarray:
    """Return the index of the latest row at each time, counting rows that are less than half a period late."""
    slack = 0.49 * min(_period(row_times, 0.0), period)
    return (np.searchsorted(row_times, times + slack, "right") - 1).clip(0)


def _period(times: np.ndarray, default: float) -> float:
    gaps = np.diff(times)
    return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else default


def _fitting_unit(times: np.ndarray, duration: float) -> float:
    """Return ms, µs, ns or Excel's day in seconds if the times then span about `duration`, and otherwise 1."""
    return next((unit for unit in (1e-3, 1e-6, 1e-9, 86400) if 0.5 < np.ptp(times) * unit / duration < 2), 1.0)


def _row_times(table: ActionTable, rows: int, video: Timeline, context: ReaderContext) -> np.ndarray:
    """Return the time of each of the first `rows` rows, in seconds from the video's first frame."""
    duration, rate = video.times[-1], context.params.action_rate or table.rate
    frames, ticks = len(video.times), np.append(video.times, duration + 1 / video.fps)
    if table.times is not None and len(table.times) - rows in (0, 1):
        times = table.times[:rows] * (table.time_unit or _fitting_unit(table.times, duration))
        times = times - times[0] if abs(times[0]) > duration else times  # Wall-clock times start anywhere.
    elif table.frames is not None and len(table.frames) - rows in (0, 1):
        numbers = table.frames[:rows] - (table.frames[0] == 1 and rows >= frames - 1)
        times = np.interp(numbers, np.arange(frames + 1), ticks) + (numbers - frames).clip(0) / video.fps
    elif rate and rows == table.rows:
        times = np.arange(rows) / rate
        if 0 < len(table.gaps) < rows - 1:  # An empty line after every row is only the file's line ending.
            context.warn(f"{table.path}: {table.gaps[0]} is empty. If it lacks an action, the later ones are early.")
    else:
        count = max(-(-rows // frames), 1)
        if table.gaps and count * (frames - 1) <= rows + len(table.gaps) <= count * frames:
            advice = "Fill in or remove that row, or add a column 'frame'"
            raise Unreadable(table.path, f"{table.gaps[0]} is empty, and may stand for a missing action. {advice}")
        if rows < count * (frames - 1):
            reason = f"its {rows} rows do not match the {frames} frames of {video.path.name}"
            advice = "Give one row a frame or a whole number of them, add a column 'time' in seconds"
            raise Unreadable(table.path, f"{reason}. {advice}, or set dataset.params.action_rate")
        return np.interp(np.arange(rows) / count, np.arange(frames + 1), ticks)
    if (backward := np.diff(times) < 0).any():
        raise Unreadable(table.path, f"its time runs backward in data row {backward.argmax() + 2}")
    gaps, period = np.diff(times), _period(times, 0.0)
    is_even = np.isclose(gaps, period, rtol=0.25).sum() >= 0.75 * len(gaps)
    if table.state and is_even and (lost := gaps > 3.5 * max(period, 1 / video.fps)).any():  # A state cannot be held.
        raise Unreadable(table.path, f"rows are missing after data row {lost.argmax() + 1}, where its time jumps")
    slack = max(MISMATCH * duration, 1.5 * period, 1.5 / video.fps)
    if times[0] > slack or abs(times[-1] - duration) > slack:
        reason = f"its rows run from {times[0]:.2f} to {times[-1]:.2f} s, which does not match {video.path.name}"
        raise Unreadable(table.path, f"{reason}, whose frames run from 0 to {duration:.2f} s")
    return times
