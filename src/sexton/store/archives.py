"""The files that a job asked to `fetch`, as one archive. No path leads out of either directory."""

import glob
import os
import shutil
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from sexton.model import jobs, units


class ArchiveError(Exception):
    """Its text is for the user."""


def _is_inside(path: str, directory: str) -> bool:
    real = os.path.realpath(directory)
    return os.path.commonpath([os.path.realpath(path), real]) == real


def _raise(error: OSError) -> None:
    raise error


def _matches(directory: str, pattern: str) -> Iterator[str]:
    literal = [pattern] if os.path.lexists(f"{directory}/{pattern}") else []
    for name in literal or glob.iglob(pattern, root_dir=directory, recursive=True):
        path = f"{directory}/{name}"
        if not _is_inside(path, directory):
            raise ArchiveError(f"{name!r} leads outside the scratch directory")
        if not os.path.isdir(path):
            yield os.path.normpath(name)
            continue
        for parent, _, names in os.walk(path, onerror=_raise):
            yield from (os.path.relpath(f"{parent}/{each}", directory) for each in names)


def pack(directory: str, patterns: list[str], path: str) -> list[str]:
    """Returns the patterns that matched nothing. Raises ArchiveError or OSError."""
    names: dict[str, None] = {}
    unmatched, size = [], 0
    for pattern in patterns:
        matched = False
        for name in _matches(directory, pattern):
            if not _is_inside(f"{directory}/{name}", directory):
                raise ArchiveError(f"{name!r} leads outside the scratch directory")
            if os.path.isfile(f"{directory}/{name}"):
                size += 0 if name in names else os.path.getsize(f"{directory}/{name}")
                names[name], matched = None, True
            if size > jobs.MAX_FILES_BYTES or len(names) > jobs.MAX_FILES:
                limit = f"{jobs.MAX_FILES:,} files and {units.show_size(jobs.MAX_FILES_BYTES)}"
                raise ArchiveError(f"with {name!r}, they pass the limit of {limit}")
        unmatched += [] if matched else [pattern]
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in names:
            archive.add(f"{directory}/{name}", name)
    return unmatched


def unpack(packed: BinaryIO, directory: str) -> None:
    """Each file appears whole, in place of one of its name. Raises ArchiveError or OSError."""
    try:
        with tarfile.open(fileobj=packed, mode="r|", bufsize=1 << 16) as archive:
            for member in archive:
                target = os.path.join(directory, member.name)
                parent = os.path.dirname(target)
                source = archive.extractfile(member) if member.isfile() else None
                if source is None or not _is_inside(parent, directory):
                    raise ArchiveError(f"{member.name!r} leads outside {directory}")
                os.makedirs(parent, exist_ok=True)
                part = f"{parent}/.sexton-{os.urandom(6).hex()}"
                fd = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777)
                try:
                    with open(fd, "wb") as file:
                        shutil.copyfileobj(source, file)
                        file.flush()
                        os.fsync(fd)
                    os.replace(part, target)
                except BaseException as error:
                    os.unlink(part)
                    if isinstance(error, OSError) and error.errno:  # or it is the archive's own
                        raise ArchiveError(f"{member.name!r}: {error.strerror}") from None
                    raise
    except tarfile.TarError as error:
        raise ArchiveError(f"the archive is damaged: {error}") from None
