"""The role of a column, from its name. docs/recordings.md lists the names."""

import functools
import re

_TIME_UNITS = {
    1.0: r"s|secs?|seconds",
    1e-3: r"ms|msecs?|millis|millisec(ond)?s?",
    1e-6: r"us|usecs?|micros|microsec(ond)?s?",
    1e-9: r"ns|nsecs?|nanos|nanosec(ond)?s?",
}
_UNIT = "|".join(_TIME_UNITS.values())
_CLOCK = r"(wall|unix|epoch|ros|elapsed|capture|frame|video|sim|system|host|header|utc|relative|abs|rel)_"
_TIME = rf"({_CLOCK})*(t|ts|pts|times?|stamp|date_?time|elapsed|clock)|(\w+_)?time_?stamps?"
_ROLES = {
    "time": rf"({_TIME})(_(utc|unix|iso|in))*(_?({_UNIT}))?|(?!s$)({_UNIT})",
    "frame": r"frames?(_(id|idx|index|no|nr|num|number))?",
    "reward": r"(next_)?rew(ard)?s?",
    "terminated": r"(next_|is_)?(terminated|terminals?|terminations?)",
    "truncated": r"(\w+_)?(trunc|truncated|truncations?|timeouts?)",
    "done": r"(next_|is_)?dones?",
    "success": r"(next_|is_)?success",
    "episode": r"episode(_(id|idx|index))?",
    "counter": r"|index|idx|id|row|no|nr|(time_?)?steps?(_(id|idx|index))?|unnamed_0"
    r"|index_level_0|is_first|is_last|discount|date|dt|duration(_\w+)?|(\w+_)?time(_\w+)?",
    "state": r"(observation_)?(environment_)?states?(_.*|\d+)?|obs(ervations?)?(_?\d+)?",
    "next_state": r"next_(states?|obs(ervations?)?)(_.*|\d+)?",  # As an action, it would leak the future.
    "action": r"act(ion)?s?(_.*|\d+)?",
    "rate": r"fps|hz|rate|freq(uency)?",
    "text": r"texts?|instructions?|tasks?|captions?|prompts?|descriptions?|language_instruction|task_description",
}
_KEYS = r"(\w+_)?(keys?|buttons?|commands?|cmd|moves?|directions?|controls?|inputs?|pressed)(_\w+)?"
_NOTES = r"(\w+_)?(notes?|comments?|remarks?|names?|labels?|files?|filename|paths?|images?|videos?|url)"


@functools.lru_cache(4096)
def role_of(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _words(name))), None)


def time_unit(name: str) -> float | None:
    """Return the seconds in one unit of a time column, if its name gives the unit."""
    last = _words(name).rpartition("_")[2]
    return next((unit for unit, pattern in _TIME_UNITS.items() if re.fullmatch(pattern, last)), None)


def names_keys(name: str, numeric: bool) -> bool:
    """Return whether a column is named as a key or a button. One of words may also be named as a command or a move."""
    return bool(re.fullmatch(r"(\w+_)?(keys?|buttons?)(_\w+)?" if numeric else _KEYS, _words(name)))


def names_notes(name: str) -> bool:
    return bool(re.fullmatch(_NOTES, _words(name)))


def _words(name: str) -> str:
    """Return "time_ms" for "Time (ms)" or "timeMs"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub("[µμ]", "u", name[:100]))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")
