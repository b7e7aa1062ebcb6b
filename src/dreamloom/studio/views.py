"""A game as the JSON that the page draws."""

import dataclasses
from typing import Any

from dreamloom.core.interfaces import Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.studio.game import Game
from dreamloom.studio.messages import Reply, image_url
from dreamloom.studio.snapshots import Snapshot

SHOWN_VALUES = 12
HISTORY_PAGE = 400  # steps in one reply, so that a long history does not block other players


def view(game: Game) -> Reply:
    """Describe the step at the cursor, the timeline and the mode."""
    timeline, now, stepper = game.timeline, game.timeline.now, game.stepper
    keys, real = stepper.present_fields(now.state), None
    if now.reference:
        real = fields(stepper.spec, stepper.observation(now.reference), now.reference.score, keys)
        real |= {"ended": bool(now.real and now.real.ended), "picture": now.real and now.real.picture}
    reply: Reply = {
        "type": "view",
        "model": fields(stepper.spec, stepper.render(now.state), now.score, keys),
        "real": real,
        "step": now.step,
        "action": now.action,
        "reward": now.reward,
        "ended": now.ended,
        "point": point(now),
        "mode": game.mode,
        "driver": game.driver,
        "start": dataclasses.asdict(now.start),
        "alongside": now.real is not None,
        "recorded": game.recording_goes_on,
        "range": [timeline.snapshots[0].step, timeline.snapshots[-1].step],
        "branch": timeline.branch,
        "branches": [[number, snapshots[-1].step] for number, snapshots in timeline.branches.items()],
        "kinds": [_kind(snapshots[-1]) for snapshots in timeline.branches.values()],
        "memory": [timeline.used, timeline.max_bytes],
        "discards": game.discards,
    }
    if now.start.episode is not None:
        library = stepper.library
        reply["recording"] = {"name": library.name(now.start.episode), "text": library.text(now.start.episode)}
        if now.row is not None and game.recording_goes_on:
            reply["recording"]["action"] = library.action_after(now.row)[0].tolist()
    if now.policy:
        distribution = now.policy.distribution
        log_probs = distribution.log_probs if isinstance(distribution, MultiCategorical) else []
        reply["value"], reply["advice"] = now.policy.value.item(), distribution.mode[0].tolist()
        reply["chances"] = [part[0].exp().tolist() for part in log_probs]
    return reply


def history(game: Game, first: int) -> Reply:
    """Return a page of the current branch's points, from step `first` on."""
    snapshots = game.timeline.snapshots
    place = max(first - snapshots[0].step, 0)
    points = [point(each) for each in snapshots[place : place + HISTORY_PAGE]]
    return {"type": "history", "branch": game.timeline.branch, "points": points}


def point(snapshot: Snapshot) -> dict[str, Any]:
    """Return what the curves show of one step."""
    reference = snapshot.reference
    return {
        "step": snapshot.step,
        "value": snapshot.policy.value.item() if snapshot.policy else None,
        "uncertainty": snapshot.uncertainty,
        "termination": snapshot.termination,
        "score": snapshot.score,
        "values": snapshot.values,
        "real_score": reference.model_score if reference else None,
        "real_values": reference.values if reference else None,
    }


def fields(spec: Spec, observation: Observation, score: float, keys: list[str]) -> Reply:
    arrays = {key: observation[key][0].numpy(force=True) for key in keys}
    cameras = [[key, image_url(each)] for key, each in arrays.items() if key in spec.cameras]
    values = [[key, each[:SHOWN_VALUES].tolist()] for key, each in arrays.items() if key not in spec.cameras]
    return {"cameras": cameras, "values": values, "score": score}


def _kind(last: Snapshot) -> str:
    return "real" if last.real else "model" if last.row is None else "recording"
