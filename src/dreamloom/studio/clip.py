"""A stretch of a game as an MP4 file."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import ImageOps

from dreamloom.core.interfaces import Observation, State
from dreamloom.report.pictures import CHART_HEIGHT, CHART_WIDTH, draw
from dreamloom.report.video import write_film
from dreamloom.studio.messages import image_at
from dreamloom.studio.snapshots import Snapshot, Stepper

MAX_FRAMES = 450


def encode_clip(stepper: Stepper, snapshots: list[Snapshot], rate: float) -> bytes:
    """Show the model, after the reference and the environment's own picture if every step has those."""
    cameras = [key for key in stepper.present_fields(snapshots[0].state) if key in stepper.spec.cameras]
    all_compared = all(each.reference for each in snapshots)
    all_rendered = all(each.real and each.real.picture for each in snapshots)

    def picture(observation: Observation, state: State) -> np.ndarray:
        frames = [observation[key][0].numpy(force=True) for key in cameras]
        return draw(frames, stepper.model.features(state).flatten().numpy(force=True))

    def panels(snapshot: Snapshot) -> list[tuple[str, np.ndarray]]:
        row = []
        if all_rendered and snapshot.real and snapshot.real.picture:
            padded = ImageOps.pad(image_at(snapshot.real.picture), (2 * CHART_WIDTH, 2 * CHART_HEIGHT), color="white")
            row.append(("real environment", np.asarray(padded)))
        if all_compared and snapshot.reference:
            observation = stepper.observation(snapshot.reference)
            state = snapshot.state if cameras else stepper.agent.model_state_at(observation)
            row.append(("real", picture(observation, state)))
        return [*row, (f"model, step {snapshot.step}", picture(stepper.render(snapshot.state), snapshot.state))]

    with tempfile.TemporaryDirectory(prefix="dreamloom-") as folder:
        path = Path(folder) / "clip.mp4"
        write_film(path, map(panels, snapshots), rate)
        return path.read_bytes()
