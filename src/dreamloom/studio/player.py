"""A session in a world model: turns the page's messages into calls on a `Game`."""

import base64
from typing import cast, get_args

import numpy as np

from dreamloom.agents.run import AgentRun
from dreamloom.core.errors import UserError
from dreamloom.envs.layout import entry_names
from dreamloom.envs.single import FROM_PYTHON
from dreamloom.studio import views
from dreamloom.studio.clip import MAX_FRAMES, encode_clip
from dreamloom.studio.controls import describe_controls, natural_rate
from dreamloom.studio.demonstrations import Demonstrations
from dreamloom.studio.game import FullError, Game
from dreamloom.studio.library import PAGE_SIZE
from dreamloom.studio.messages import Message, Reply
from dreamloom.studio.snapshots import MAX_CURVES, Driver, Start, Stepper

MAX_DENOISING, MAX_INTEGER = 64, 2**31
DRIVERS = get_args(Driver)


class Player:
    def __init__(self, run: AgentRun, demonstrations: Demonstrations) -> None:
        self.run, self.spec, self.demonstrations = run, run.ctx.spec, demonstrations
        self.stepper = Stepper(run)
        self.library = self.stepper.library
        self.game = Game(self.stepper)
        self.rate = natural_rate(run.config, run.simulator.initial_states.fps)
        self.chosen: list[float] | None = None  # the player's last action, for the controls of a reloaded page

    def greet(self) -> list[Reply]:
        run, info = self.run, self.stepper.model.info
        env_id = run.config.env.id
        curves = [(key, name) for key, names in entry_names(self.spec, env_id).items() for name in names]
        rewarded = run.simulator.initial_states.scene.get("rewarded")
        hello = {
            "type": "hello",
            "kind": "world",
            "controls": describe_controls(run.config, self.spec, run.ctx.spaces.action),
            "chosen": self.chosen,
            "curves": curves[:MAX_CURVES],
            "entries": len(curves),
            "rate": self.rate,
            "agent": run.policy is not None,
            "rewarded": run.policy is not None or rewarded is None or bool(rewarded.any()),
            "clipped": run.config.agent.clip_rewards,
            "real": bool(env_id) and (env_id != FROM_PYTHON or run.ctx.factory is not None),
            "saves": self.demonstrations.folder is not None,
            "episodes": len(self.library),
            "denoising": self.stepper.denoising if info.flow else None,
            "spread": None if info.has_uncertainty else self.stepper.measures_spread,
        }
        return [hello, views.view(self.game)]

    def answer(self, message: Message) -> Reply:
        match message.type:
            case "history":
                return views.history(self.game, message.integer("first", 0, MAX_INTEGER))
            case "episodes":
                listed = self.library.page(self._episode(message, "first"))
                return {"type": "episodes", "episodes": listed, "page": PAGE_SIZE}
            case "preview":
                return self._preview(*self._stored_frame(message))
            case "clip":
                return self._clip()
            case "demonstration":
                return self._save_demonstration()
        try:
            self._change(message)
        except FullError as error:
            return views.view(self.game) | {"full": error.limit, "refused": message.values}
        return views.view(self.game)

    def close(self) -> None:
        self.stepper.close()

    def _change(self, message: Message) -> None:
        """Apply a message that is answered with the view.

        The page sends `advance`, `act` and `begin`, which stop at a limit. `step` and `restart` are for programs,
        which cannot be asked: they discard what they must.
        """
        game = self.game
        match message.type:
            case "advance":
                game.advance(self._action(message))
            case "act":
                game.drive(self._driver(message))
                game.act(self._action(message))
            case "step":
                self._step(message)
            case "begin":
                game.begin(self._start(message))
            case "restart":
                game.reset(self._start(message))
            case "drive":
                game.drive(self._driver(message))
            case "seek":
                game.seek(message.integer("step", -MAX_INTEGER, MAX_INTEGER))
            case "back":
                game.seek(game.timeline.now.step - 1)
            case "branch":
                game.switch(message.integer("branch", 1, MAX_INTEGER))
            case "delete":
                game.delete(message.integer("branch", 1, MAX_INTEGER))
            case "discards":
                game.discards = message.flag("on")
            case "spread":
                self.stepper.measures_spread = message.flag("on") and not self.stepper.model.info.has_uncertainty
            case "denoising":
                most = max(MAX_DENOISING, self.run.config.sampler.num_steps)
                self.stepper.denoising = message.integer("steps", 1, most)
            case _:
                raise UserError(f"There is no message of the type {message.type!r:.40}.")

    def _step(self, message: Message) -> None:
        """Act with the message's own driver, which is the player by default."""
        game, driver = self.game, message.text("driver")
        if game.timeline.now.ended or (driver == "recording" and not game.recording_goes_on):
            return
        if driver == "recording":
            game.driver = "recording"
        else:
            game.drive("agent" if driver == "agent" else "you")
        game.act(self._action(message), discard=True)

    def _driver(self, message: Message) -> Driver:
        if (driver := message.text("driver")) not in DRIVERS:
            raise UserError(f"'driver' must be one of: {', '.join(DRIVERS)}.")
        return cast(Driver, driver)

    def _action(self, message: Message) -> list[float] | None:
        if self.game.driver != "you":
            return None
        field = self.spec.action
        ranges = [(0.0, count - 1.0) for count in field.classes] or [(-1.0, 1.0)] * field.width
        self.chosen = message.numbers("action", ranges, integer=bool(field.classes))
        return self.chosen

    def _start(self, message: Message) -> Start:
        if message.has("episode"):
            return Start(False, *self._stored_frame(message))
        return Start(real=bool(message.values.get("real")))

    def _episode(self, message: Message, name: str) -> int:
        return message.integer(name, 0, len(self.library.replay.store) - 1)

    def _stored_frame(self, message: Message) -> tuple[int, int]:
        episode = self._episode(message, "episode")
        return episode, message.integer("frame", 0, self.library.replay.store.length(episode))

    def _preview(self, episode: int, frame: int) -> Reply:
        replay = self.library.replay
        observation = replay.observations(np.array([self.library.row(episode, frame)]))
        return {"type": "preview"} | views.fields(self.spec, observation, 0, list(replay.store.field_shapes(episode)))

    def _clip(self) -> Reply:
        timeline = self.game.timeline
        snapshots = timeline.snapshots[: timeline.place + 1][-MAX_FRAMES:]
        content = base64.b64encode(encode_clip(self.stepper, snapshots, self.rate)).decode()
        return {"type": "clip", "content": content, "steps": [snapshots[0].step, snapshots[-1].step]}

    def _save_demonstration(self) -> Reply:
        """Save the branch's real steps up to the cursor."""
        timeline = self.game.timeline
        snapshots = [each for each in timeline.snapshots[: timeline.place + 1] if each.real]
        store = self.demonstrations.save([each.real for each in snapshots if each.real])
        return {
            "type": "demonstration",
            "steps": [snapshots[0].step, snapshots[-1].step],
            "by_agent": sum(each.driver == "agent" for each in snapshots[1:]),
            "folder": str(store.path),
            "episodes": len(store),
        }
