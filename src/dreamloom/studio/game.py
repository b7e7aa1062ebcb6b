"""A player's history and every change to it. The page holds only the clock and the pressed keys."""

from typing import Literal

from dreamloom.core.errors import UserError
from dreamloom.studio.steps import Driver, GameStep, Snapshot, Start, Stepper

MAX_BYTES, MAX_BRANCHES = 2**30, 200
SNAPSHOT_BYTES, MIN_SNAPSHOTS, MAX_SNAPSHOTS = 2**28, 30, 1000


class FullError(UserError):
    """The history has reached a limit, which the argument names. Nothing is deleted unless the player asks."""


class Game:
    """Branches of steps, a cursor on one of them, and the driver who chooses the next action.

    Branches of one game share the steps before their fork. All steps are kept, but only some of their snapshots.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.driver: Driver = "you"
        self.branches: dict[int, list[GameStep]] = {}
        self.branch = self.cursor = self._bytes = self._last_branch = 0
        self._snapshots: dict[GameStep, Snapshot] = {}  # oldest first
        self.begin(Start())

    @property
    def steps(self) -> list[GameStep]:
        return self.branches[self.branch]

    @property
    def now(self) -> GameStep:
        return self.steps[self.cursor]

    @property
    def mode(self) -> Literal["replay", "live", "ended", "recording ended"]:
        """What `advance` will do: replay a stored step, take a new one ("live"), or nothing."""
        follows = self.driver == "recording"
        if self.now is not self.steps[-1] and not (follows and self.steps[self.cursor + 1].frame is None):
            return "replay"
        if self.now.ended:
            return "ended"
        return "recording ended" if follows and not self.now.recording_goes_on else "live"

    @property
    def share_used(self) -> float:
        return self._bytes / MAX_BYTES

    def snapshot(self, number: int) -> Snapshot:
        """Return the snapshot of a step of this branch, recomputing it from the nearest earlier one that is kept."""
        kept = next((n for n in range(number, -1, -1) if self.steps[n] in self._snapshots), -1)
        snapshot = self._snapshots[self.steps[kept]] if kept >= 0 else None
        for step in self.steps[kept + 1 : number + 1]:
            snapshot = self.stepper.compute(step, snapshot)
            self._keep(step, snapshot)
        assert snapshot is not None
        return snapshot

    def begin(self, start: Start) -> None:
        """Begin a game on a new branch. It replaces the current one only if that has neither steps nor a recording."""
        unused = bool(self.branches) and len(self.steps) == 1 and self.now.frame is None
        if not unused:
            self._check_branches()
        step, snapshot = self.stepper.first(start)
        if unused:
            self.steps[0] = step
        else:
            self._open([step])
        self.cursor = 0
        self._keep(step, snapshot)
        self._collect()
        if self.driver != "agent" or step.driver == "recording":
            self.driver = step.driver

    def advance(self, action: list[float] | None) -> None:
        """Go one step forward. Before the branch's end this replays, and changes nothing."""
        if self.mode == "replay":
            self.cursor += 1
        else:
            self.act(action)

    def act(self, action: list[float] | None) -> None:
        """Take a new step, with `action` if the player drives. Before the branch's end this forks.

        Leaving a recording forks too, so that it can be followed again.
        """
        now, follows = self.now, self.driver == "recording"
        if now.ended or (follows and not now.recording_goes_on):
            return
        if self.share_used >= 1:
            raise FullError(f"{MAX_BYTES // 2**20:,} MB")
        if forks := now is not self.steps[-1] or (now.recording_goes_on and not follows):
            self._check_branches()
        step, snapshot = self.stepper.next(now, self.snapshot(self.cursor), self.driver, action)
        if forks:
            self._open(self.steps[: self.cursor + 1])
        self.steps.append(step)
        self.cursor += 1
        self._bytes += step.size
        self._keep(step, snapshot)

    def drive(self, driver: Driver) -> None:
        """Change the driver. Choosing a recording that was left moves the cursor back to where it was left."""
        if driver == "agent" and self.stepper.agent.policy is None:
            raise UserError("This run has no agent.")
        if driver == "recording":
            left = next((each for each in self.steps[self.cursor :: -1] if each.frame is not None), None)
            if left is None:
                raise UserError("This branch has no recording. Start one from a stored episode.")
            if self.steps[-1].frame is None:
                following = (n for n, steps in self.branches.items() if steps[-1].frame is not None and left in steps)
                self.branch = max(following, default=self.branch)
            self.cursor = left.number
        self.driver = driver

    def seek(self, number: int) -> None:
        """Move the cursor to the branch's nearest step."""
        self.cursor = min(max(number, 0), len(self.steps) - 1)
        if self.driver == "recording" and self.now.frame is None:
            self.driver = "you"

    def switch(self, branch: int) -> None:
        """Move the cursor to the end of a branch."""
        self._check_exists(branch)
        self.branch, self.cursor = branch, len(self.branches[branch]) - 1
        self.driver = self.now.driver

    def delete(self, branch: int) -> None:
        """Delete a branch. If the cursor was on it, it moves to the newest one."""
        self._check_exists(branch)
        if len(self.branches) == 1:
            raise UserError("The only branch cannot be deleted. Start a new game first.")
        del self.branches[branch]
        if branch == self.branch:
            self.switch(max(self.branches))
        self._collect()

    def _open(self, steps: list[GameStep]) -> None:
        self.branch = self._last_branch = self._last_branch + 1
        self.branches[self.branch] = steps

    def _check_exists(self, branch: int) -> None:
        if branch not in self.branches:
            raise UserError(f"There is no branch {branch}.")

    def _check_branches(self) -> None:
        if len(self.branches) >= MAX_BRANCHES:
            raise FullError(f"{MAX_BRANCHES} branches")

    def _keep(self, step: GameStep, snapshot: Snapshot) -> None:
        """Cache a snapshot, and evict another if the cache is full.

        The newest quarter stays, which makes short rewinds free. Of the others, the one goes whose step's number has
        the fewest factors of 2, so that those left are evenly spaced and no recomputation is long.
        """
        self._snapshots[step] = snapshot
        capacity = min(max(SNAPSHOT_BYTES // snapshot.size, MIN_SNAPSHOTS), MAX_SNAPSHOTS)
        if len(self._snapshots) > capacity:
            older = list(self._snapshots)[: -capacity // 4]
            del self._snapshots[min(older, key=lambda each: each.number & -each.number)]

    def _collect(self) -> None:
        """Count the bytes of the steps that are on any branch, and drop the snapshots of the others."""
        steps = set().union(*self.branches.values())
        self._bytes = sum(step.size for step in steps)
        self._snapshots = {step: snapshot for step, snapshot in self._snapshots.items() if step in steps}
