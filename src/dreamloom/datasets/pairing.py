"""Finding the file that a row of a table names, however the row spells its path."""

import posixpath
import unicodedata
from collections.abc import Iterable


def folded(name: str) -> str:
    """Return a file name without case and in one Unicode form, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


class NameIndex:
    """Looks up relative POSIX paths by a name that may have more or fewer leading folders, or no suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._whole: dict[str, str | None] = {}  # None where several paths share the key
        self._tails: dict[str, str | None] = {}
        for path in self._paths:
            for spelling in {folded(path), posixpath.splitext(folded(path))[0]}:
                self._whole[spelling] = None if spelling in self._whole else path
                for tail in _tails_of(spelling):
                    self._tails[tail] = None if tail in self._tails else path

    def exact(self, name: str) -> str | None:
        path = _normalised(name)
        return path if path in self._paths else None

    def find(self, name: str) -> str | None:
        """Return the path that equals the name, or else the only one that ends like it or that it ends with."""
        if exact := self.exact(name):
            return exact
        key = folded(_normalised(name))
        if key in self._whole or key in self._tails:
            return self._whole.get(key) or self._tails[key]
        return next((self._whole[tail] for tail in _tails_of(key) if tail in self._whole), None)


def _normalised(name: str) -> str:
    return "/".join(part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _tails_of(path: str) -> list[str]:
    """`a/b/c` gives `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")[-32:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
