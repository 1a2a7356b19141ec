"""The user's own modules, as an archive that a node imports from if it lacks the files.

Those are the sources on `sys.path` outside the standard library and site-packages: modules, and
packages that have an `__init__.py` or have been imported. What is imported already goes in first.
"""

import io
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress

from sexton.model.units import show_size
from sexton.script.modules import INSTALLED

LARGEST = 16 << 20
MAX_FILES = 2000


def _tops() -> Iterator[tuple[str, str]]:
    for entry in sys.path:
        root = os.path.abspath(entry) if isinstance(entry, str) else "/"
        if root != "/" and not INSTALLED.search(root):
            with suppress(OSError):
                # Each name costs a `stat`, so those that may well be data are the ones to drop.
                names = sorted(filter(_may_be_code, os.listdir(root)), key=_likeliest_first)
                yield from ((root, name) for name in names[: 10 * MAX_FILES])


def _may_be_code(name: str) -> bool:
    stem = name.removesuffix(".py")
    return stem.isidentifier() and stem not in ("sexton", "__main__")


def _likeliest_first(name: str) -> tuple[bool, bool, str]:
    return name.removesuffix(".py") not in sys.modules, not name.endswith(".py"), name


def _sources(root: str, name: str) -> Iterator[str]:
    path = f"{root}/{name}"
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


def _warning(limit: str, left_out: str) -> str:
    return (
        f"sexton sends other machines at most {limit} of your own modules, and leaves out "
        f"{left_out}; if a job needs that there, install it or shorten sys.path"
    )


def archive() -> tuple[bytes, list[str]]:
    """Empty if there is nothing to send. Also returns a warning for each limit that it meets."""
    tops = sorted(_tops(), key=lambda top: top[1].removesuffix(".py") not in sys.modules)
    buffer, size, seen = io.BytesIO(), 0, set[str]()
    too_large: list[str] = []
    warnings = []
    with zipfile.ZipFile(buffer, "w") as zipped:
        for root, name in ((at, each) for at, top in tops for each in _sources(at, top)):
            path = f"{root}/{name}"
            if name in seen:
                continue
            if len(seen) >= MAX_FILES:
                warnings.append(_warning(f"{MAX_FILES:,} files", f"{path} and all after it"))
                break
            with suppress(OSError, UnicodeError):
                if name.endswith("/"):
                    zipped.mkdir(name)
                elif size + os.path.getsize(path) > LARGEST:
                    too_large.append(path)
                    continue
                elif os.path.isfile(path):
                    with open(path, "rb") as file:
                        zipped.writestr(name, file.read())
                    size += os.path.getsize(path)
                seen.add(name)
    if too_large:
        more = f" and {len(too_large) - 1:,} more" * (len(too_large) > 1)
        warnings.append(_warning(show_size(LARGEST), too_large[0] + more))
    return buffer.getvalue() if seen else b"", warnings
