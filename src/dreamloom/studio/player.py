"""A session in a world model: applies the page's messages to a `Game`, and describes the game to the page."""

import base64

from pydantic import NonNegativeInt

from dreamloom.agents.simulator import Simulator
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation
from dreamloom.envs.layout import entry_names
from dreamloom.envs.single import FROM_PYTHON
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.studio.clip import MAX_FRAMES, encode_clip
from dreamloom.studio.controls import describe_controls, natural_rate
from dreamloom.studio.demonstrations import Demonstrations
from dreamloom.studio.game import FullError, Game
from dreamloom.studio.messages import Reply, Session, check_range, image_url
from dreamloom.studio.real_env import RewindableEnv
from dreamloom.studio.recordings import Recording
from dreamloom.studio.steps import MAX_CURVES, Driver, Start, Stepper

MAX_DENOISING = 64
EPISODES_PAGE = 20
HISTORY_PAGE = 400  # steps in one reply, so that a long history does not block other players

Action = list[int | float] | None


class Player(Session):
    """A handler that returns nothing is answered with the view of the game."""

    def __init__(
        self,
        simulator: Simulator,
        recordings: list[Recording],
        demonstrations: Demonstrations,
        env: RewindableEnv | None,
    ) -> None:
        self.simulator, self.recordings, self.demonstrations = simulator, recordings, demonstrations
        self.config, self.spec = simulator.ctx.config, simulator.ctx.spec
        self.stepper = Stepper(simulator, recordings, env)
        self.game = Game(self.stepper)
        self.rate = natural_rate(self.config, simulator.initial_states.fps)
        names = entry_names(self.spec, self.config.env.id)
        self.curves = [(key, name) for key in names for name in names[key]]

    def greet(self) -> list[Reply]:
        simulator, env_id = self.simulator, self.config.env.id
        has_agent, info = simulator.agent.policy is not None, simulator.model.info
        hello = {
            "type": "hello",
            "kind": "world",
            "controls": describe_controls(self.config, self.spec, simulator.ctx.spaces.action),
            "curves": self.curves[:MAX_CURVES],
            "entries": len(self.curves),
            "pixels": bool(self.spec.cameras),
            "rate": self.rate,
            "agent": has_agent,
            "rewarded": has_agent or simulator.rewarded,
            "clipped": self.config.agent.clip_rewards,
            "real": bool(env_id) and (env_id != FROM_PYTHON or simulator.ctx.factory is not None),
            "saves": self.demonstrations.folder is not None,
            "episodes": len(self.recordings),
            "heldout": sum(each.heldout for each in self.recordings),
            "denoising": self.stepper.denoising if info.flow else None,
            "spread": None if info.has_uncertainty else self.stepper.measures_spread,
        }
        return [hello, self._view()]

    def answer(self, text: str) -> Reply:
        try:
            return super().answer(text) or self._view()
        except FullError as error:
            return self._view() | {"full": str(error), "refused": text}

    def close(self) -> None:
        self.stepper.env.close()

    def on_begin(self, real: bool = False, episode: int | None = None, frame: int = 0) -> None:
        start = Start("real" if real else "model")
        self.game.begin(start if episode is None else Start("recording", self._recording(episode, frame), frame))

    def on_advance(self, action: Action = None) -> None:
        self.game.advance(self._checked(action))

    def on_act(self, driver: Driver, action: Action = None) -> None:
        self.game.drive(driver)
        self.game.act(self._checked(action))

    def on_drive(self, driver: Driver) -> None:
        self.game.drive(driver)

    def on_seek(self, step: int) -> None:
        self.game.seek(step)

    def on_back(self) -> None:
        self.game.seek(self.game.cursor - 1)

    def on_branch(self, branch: int) -> None:
        self.game.switch(branch)

    def on_delete(self, branch: int) -> None:
        self.game.delete(branch)

    def on_spread(self, on: bool) -> None:
        self.stepper.measures_spread = on

    def on_denoising(self, steps: int) -> None:
        check_range("steps", steps, 1, max(MAX_DENOISING, self.config.sampler.num_steps))
        self.stepper.denoising = steps

    def on_history(self, first: NonNegativeInt) -> Reply:
        points = [step.point._asdict() for step in self.game.steps[first : first + HISTORY_PAGE]]
        return {"type": "history", "branch": self.game.branch, "first": first, "points": points}

    def on_episodes(self, first: int) -> Reply:
        self._recording(first, 0)
        listed = [each.summary for each in self.recordings[first : first + EPISODES_PAGE]]
        return {"type": "episodes", "episodes": listed, "page": EPISODES_PAGE}

    def on_preview(self, episode: int, frame: int) -> Reply:
        recording = self._recording(episode, frame)
        keys = list(recording.replay.store.field_shapes(recording.episode))
        return {"type": "preview", "cameras": self._cameras(recording.observation(frame), keys)}

    def on_clip(self) -> Reply:
        steps = self.game.steps[: self.game.cursor + 1][-MAX_FRAMES:]
        content = base64.b64encode(encode_clip(self.game, steps, self.curves, self.rate)).decode()
        return {"type": "clip", "content": content, "steps": [steps[0].number, steps[-1].number]}

    def on_demonstration(self) -> Reply:
        """Save the branch's real steps up to the cursor."""
        steps = self.game.steps[: self.game.cursor + 1]
        real = [each.real for each in steps if each.real]
        store = self.demonstrations.save(real)
        return {
            "type": "demonstration",
            "steps": [0, len(real) - 1],
            "by_agent": sum(each.driver == "agent" for each in steps[: len(real)]),
            "folder": str(store.path),
            "episodes": len(store),
        }

    def _checked(self, action: Action) -> Action:
        """Return the player's action if the player drives, and refuse one outside the action space."""
        if self.game.driver != "you":
            return None
        field = self.spec.action
        ranges = [(0, count - 1) for count in field.classes] or [(-1, 1)] * field.width
        if action is None or len(action) != len(ranges) or (field.classes and float in map(type, action)):
            raise UserError(f"'action' must be a list of {len(ranges)} {'integers' if field.classes else 'numbers'}.")
        for value, (low, high) in zip(action, ranges, strict=True):
            check_range("action", value, low, high)
        return action

    def _recording(self, episode: int, frame: int) -> Recording:
        if not self.recordings:
            raise UserError("An export has no stored episodes.")
        check_range("episode", episode, 0, len(self.recordings) - 1)
        check_range("frame", frame, 0, self.recordings[episode].length)
        return self.recordings[episode]

    def _view(self) -> Reply:
        """Describe the step at the cursor, and the branches."""
        game, now = self.game, self.game.now
        snapshot, reference = game.snapshot(game.cursor), self.stepper.reference(now)
        keys, (kind, recording, frame) = self.stepper.present_fields(snapshot.state), now.start
        view: Reply = {
            "type": "view",
            "step": now.number,
            "mode": game.mode,
            "driver": game.driver,
            "action": now.action,
            "reward": now.reward,
            "point": now.point._asdict(),
            "fields": keys,
            "cameras": self._cameras(snapshot.observation, keys),
            "real": reference and {"cameras": self._cameras(reference, keys), "score": now.unclipped_score},
            "picture": now.real and now.real.picture,
            "alongside": now.real is not None,
            "start": {"real": kind == "real"},
            "branch": game.branch,
            "branches": [[number, steps[-1].number, steps[-1].kind] for number, steps in game.branches.items()],
            "memory": game.share_used,
        }
        if recording and kind == "recording":
            view |= {"recording": recording.summary, "start": {"episode": recording.number, "frame": frame}}
        if recording and now.action is None and frame < recording.length:
            view["first_action"] = recording.action_after(frame)[0].tolist()  # Gives the sliders their positions.
        if snapshot.policy:
            distribution = snapshot.policy.distribution
            log_probs = distribution.log_probs if isinstance(distribution, MultiCategorical) else []
            view |= {"advice": distribution.mode[0].tolist(), "chances": [part[0].exp().tolist() for part in log_probs]}
        return view

    def _cameras(self, observation: Observation, keys: list[str]) -> list[tuple[str, str]]:
        return [(key, image_url(observation[key][0].numpy(force=True))) for key in keys if key in self.spec.cameras]
