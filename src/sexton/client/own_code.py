"""The user's own modules, as an archive that a node imports from if it lacks the files.

Those are the sources on `sys.path` outside the standard library and site-packages: modules, and
packages that have an `__init__.py` or have been imported. What is imported already goes in first.
"""

import io
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress

LARGEST = 16 << 20
MOST_FILES = 2000
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)|/python3\.?\d+t?(\.zip|/lib-dynload)?$")


def _tops() -> Iterator[tuple[str, str]]:
    for entry in sys.path:
        root = os.path.abspath(entry) if isinstance(entry, str) else "/"
        if root != "/" and not _INSTALLED.search(root):
            with suppress(OSError):
                yield from ((root, name) for name in sorted(os.listdir(root))[: 10 * MOST_FILES])


def _sources(root: str, name: str) -> Iterator[str]:
    stem, path = name.removesuffix(".py"), f"{root}/{name}"
    if not stem.isidentifier() or stem in ("sexton", "__main__"):
        return
    if name.endswith(".py"):
        yield name
    elif os.path.isfile(f"{path}/__init__.py") or path in _places(name):
        for parent, folders, files in os.walk(path):
            folders[:] = [each for each in folders if each.isidentifier() and each != "__pycache__"]
            yield os.path.relpath(parent, root) + "/"
            yield from (os.path.relpath(f"{parent}/{f}", root) for f in files if f.endswith(".py"))


def _places(name: str) -> list[str]:
    spec = vars(sys.modules[name]).get("__spec__") if sys.modules.get(name) else None
    return [os.path.abspath(each) for each in (spec and spec.submodule_search_locations) or ()]


def archive() -> bytes:
    """Empty if there is nothing to send."""
    tops = sorted(_tops(), key=lambda top: top[1].removesuffix(".py") not in sys.modules)
    buffer, size, seen = io.BytesIO(), 0, set[str]()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for root, name in ((at, each) for at, top in tops for each in _sources(at, top)):
            if len(seen) >= MOST_FILES:
                break
            with suppress(OSError, UnicodeError):
                path = f"{root}/{name}"
                if name in seen or size + os.path.getsize(path) > LARGEST:
                    continue
                if name.endswith("/"):
                    zipped.mkdir(name)
                elif os.path.isfile(path):
                    with open(path, "rb") as file:
                        zipped.writestr(name, file.read())
                    size += os.path.getsize(path)
                seen.add(name)
    return buffer.getvalue() if seen else b""
