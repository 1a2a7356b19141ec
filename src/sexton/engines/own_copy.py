"""Finds the files of this sexton and of all that it depends on, to copy them to a host."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from sexton.engines import EngineError, installer

_CopiedFile = tuple[str, str]  # its name in the copy, and its path here


def _files_of_module(name: str) -> Iterator[_CopiedFile]:
    spec = find_spec(name)
    for root in (spec and spec.submodule_search_locations) or ():
        for parent, _, names in os.walk(root, followlinks=True):
            for path in (f"{parent}/{each}" for each in names):
                yield name + path.removeprefix(root), path
    if spec and spec.origin and spec.has_location and not spec.submodule_search_locations:
        yield os.path.basename(spec.origin), spec.origin


def _files_of(distribution: metadata.Distribution) -> Iterator[_CopiedFile]:
    """One that is editable lists none of its modules, and a system's package may list nothing."""
    listed = [(str(each), str(distribution.locate_file(each))) for each in distribution.files or ()]
    yield from (each for each in listed if not each[0].endswith(("RECORD", "direct_url.json")))
    if not any(name.endswith("__init__.py") for name, _ in listed):
        modules = distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")
        for name in modules.split():
            yield from _files_of_module(name)


def _distributions() -> Iterator[metadata.Distribution]:
    """A requirement with a condition counts if it is installed: the host is like this machine."""
    names = ["sexton"]
    for name in names:
        try:
            yield (distribution := metadata.distribution(name))
        except metadata.PackageNotFoundError:
            if name == "sexton":
                raise EngineError("to copy itself, sexton must be installed, as by pip") from None
            continue
        for requirement in distribution.requires or ():
            needed = re.split(r"[^\w.-]", requirement)[0].lower()
            if not re.search(r";.*\bextra\b", requirement) and needed not in names:
                names.append(needed)


def find() -> tuple[str, list[_CopiedFile]]:
    """Also returns a name for the copy, which changes whenever any file does."""
    found = {name: path for each in _distributions() for name, path in _files_of(each)}
    # The sexton that runs need not be the one that is installed.
    found = {name: path for name, path in found.items() if not name.startswith("sexton/")}
    files = sorted(
        (name, path)
        for name, path in (found | dict(_files_of_module("sexton"))).items()
        if not re.search(r"^\.\.|^/|__pycache__|\.pth$", name) and os.path.isfile(path)
    )
    digest = hashlib.sha256(installer.platform().encode())
    for name, path in files:
        with open(path, "rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        digest.update(os.fsencode(name) + content + bytes([os.access(path, os.X_OK)]))
    python = "{}.{}".format(*sys.version_info)
    return f"{metadata.version('sexton')}-py{python}-{digest.hexdigest()[:16]}", files
