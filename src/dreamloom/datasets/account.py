"""A reader's account of its input: every file, episode, row and column as used, or as skipped with a reason."""

from pathlib import Path
from typing import Any, Literal, get_args

from dreamloom.datasets.files import LFS_ADVICE, is_lfs_pointer

Unit = Literal["files", "episodes", "samples", "rows", "columns"]
MAX_EXAMPLES = 3
LFS_POINTER = f"Git LFS pointers. {LFS_ADVICE}"


class Inventory:
    """Counts, grouped by unit and reason, with the first few examples of each group.

    A reason is a short phrase that its items share, such as "empty" or "actions"; what differs goes in the example.
    Columns are all listed, and counted once by name however many tables have them.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[Unit, str, str], tuple[int, list[str]]] = {}  # the count and the examples

    @classmethod
    def from_json(cls, units: dict[Any, dict[str, list[dict[str, Any]]]]) -> "Inventory":
        account = cls()
        for unit, statuses in units.items():
            for status, groups in statuses.items():
                for group in groups:
                    account._add((unit, status, group["reason"]), group["examples"], group["count"])
        return account

    def use(self, unit: Unit, reason: str, example: object = None, count: int = 1) -> None:
        self._add((unit, "used", reason), [] if example is None else [str(example)], count)

    def skip(self, unit: Unit, reason: str, example: object = None, count: int = 1) -> None:
        self._add((unit, "skipped", reason), [] if example is None else [str(example)], count)

    def skip_file(self, path: Path, reason: str = "not read") -> None:
        """Count a file that was passed over under its kind, such as ".heic, not read"."""
        self.skip("files", LFS_POINTER if is_lfs_pointer(path) else f"{kind_of(path)}, {reason}", path)

    def merge(self, other: "Inventory") -> None:
        for key, (count, examples) in other._groups.items():
            self._add(key, examples, count)

    def to_json(self) -> dict[str, dict[str, list[dict[str, Any]]]]:
        """Return {unit: {"used": groups, "skipped": groups}}. A group has a `reason`, a `count` and `examples`."""
        units: dict[str, dict[str, list[dict[str, Any]]]] = {}
        for (unit, status, reason), (count, examples) in self._groups.items():
            entry = {"reason": reason, "count": count, "examples": examples}
            units.setdefault(unit, {"used": [], "skipped": []})[status].append(entry)
        return {unit: units[unit] for unit in get_args(Unit) if unit in units}

    def describe_skipped(self) -> str:
        return self.describe("skipped")

    def describe(self, wanted: Literal["used", "skipped"]) -> str:
        """Return what was used, or skipped, as one line for a log or an error, or "" if nothing was."""
        return "; ".join(
            f"{count:,} {unit[:-1]}(s): {reason}" + (f" ({', '.join(examples[:MAX_EXAMPLES])})" if examples else "")
            for (unit, status, reason), (count, examples) in self._groups.items()
            if status == wanted
        )

    def _add(self, key: tuple[Unit, str, str], examples: list[str], count: int) -> None:
        if count:
            total, known = self._groups.get(key, (0, []))
            both = list(dict.fromkeys(known + examples))
            self._groups[key] = (len(both), both) if key[0] == "columns" else (total + count, both[:MAX_EXAMPLES])


def kind_of(path: Path) -> str:
    return path.suffix.lower() or "no suffix"
