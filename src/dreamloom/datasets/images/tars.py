"""Grouping the members of a tar file into samples, whatever their order and names."""

import itertools
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

from dreamloom.datasets.images.captions import SIDECAR_SUFFIXES, Sidecars
from dreamloom.datasets.images.decode import SUFFIXES

Members = dict[str, tarfile.TarInfo]


def list_members(file: BinaryIO) -> tuple[list[tarfile.TarInfo], str | None]:
    """Return the members that are not folders or hidden, and the reason if the archive is damaged.

    The last sample before any damage may be incomplete, and is left out.
    """
    members = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not member.isdir() and not posixpath.basename(member.name).startswith("."):
                    members.append(member)
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops silently at a broken header.
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, OSError, ValueError, OverflowError) as error:
        last = _key(members[-1].name) if members else None
        while members and _key(members[-1].name) == last:
            members.pop()
        return members, str(error)
    return members, None


def samples(members: list[tarfile.TarInfo]) -> Iterator[Members]:
    """Yield each sample's members by role ("picture", "text", "label", "json"), in the order of the pictures."""
    for segment in _without_repeats([member for member in members if member.isfile()]):
        pictures = [name for name in segment if name.lower().endswith(SUFFIXES)]
        sidecars = dict(zip(pictures, Sidecars(segment).pair(pictures), strict=True))
        paired = {name for own in sidecars.values() for name in own.values()}
        groups: dict[str, list[str]] = defaultdict(list)
        for name in segment:
            if name in sidecars or name not in paired:
                groups[_key(name)].append(name)
        found = {picture: own for group in groups.values() for picture, own in _split_group(group, sidecars)}
        for picture in filter(found.__contains__, pictures):
            yield {role: segment[name] for role, name in (found[picture] | {"picture": picture}).items()}


def _split_group(names: list[str], sidecars: dict[str, dict[str, str]]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the samples among the pictures and the unpaired files that share a WebDataset key.

    `a.png` is the main picture, and `a.depth.png` an extra that is left out unless it has a sidecar of
    its own. With no file named after the key alone, as in `img.001.png`, the dots are part of the names.
    """
    pictures = sorted((name for name in names if name in sidecars), key=lambda name: not _is_plain(name))
    if not pictures:
        return
    main, *extras = pictures
    own = dict(sidecars[main])
    unpaired = sorted((name for name in names if name not in sidecars), key=lambda name: not _is_plain(name))
    one_sample = not extras or any(map(_is_plain, names)) or (unpaired and not any(map(sidecars.get, pictures)))
    for name in unpaired if one_sample else ():
        for role, suffixes in SIDECAR_SUFFIXES.items():
            if name.lower().endswith(suffixes):
                own.setdefault(role, name)
    yield main, own
    for picture in extras:
        if not one_sample or any(name != own.get(role) for role, name in sidecars[picture].items()):
            yield picture, sidecars[picture]


def _without_repeats(members: list[tarfile.TarInfo]) -> Iterator[Members]:
    """Split the members where a name comes again, as in shards that were joined."""
    segment: Members = {}
    for member in members:
        name = member.name.removeprefix("./")
        if name in segment:
            last_key, last_names = next(itertools.groupby(reversed(segment), _key))
            begun = list(last_names) if last_key == _key(name) else []
            carried = {each: segment.pop(each) for each in ([] if name in begun else reversed(begun))}
            yield segment
            segment = carried
        segment[name] = member
    yield segment


def _key(name: str) -> str:
    """The WebDataset key: the path up to the first dot of the file name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _is_plain(name: str) -> bool:
    return posixpath.basename(name).count(".") == 1
