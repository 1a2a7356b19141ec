"""The files through which a launcher learns of a job's hosts and CPUs. Like jobs share them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sexton.contain import scratch
from sexton.contain.directories import make_directory
from sexton.store.run_directory import RunDirectory

SCRIPTS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "scripts")
_CPUS = "sys/devices/system/cpu"

# By path: a file's bytes, or the target of a link.
_Tree = Mapping[str, bytes | str]


def _links(directory: str, *left_out: str) -> Iterator[tuple[str, str]]:
    with suppress(OSError):
        for name in set(os.listdir(f"/{directory}")).difference(left_out):
            yield os.path.join(directory, name), os.path.join("/", directory, name)


class LauncherFiles:
    def __init__(self, directory: RunDirectory) -> None:
        self.root = f"{directory.path}/mpi"
        self._trees: dict[str, _Tree] = {}  # by their directories
        self._directory = directory
        directory.on_check.append(self._restore)

    def __len__(self) -> int:
        return len(self._trees)

    def hosts(self, hosts: tuple[str, ...], cpus: int) -> str:
        """A directory with `hosts`, which has a line for each CPU, and `slots` for Open MPI."""
        path = self._path(hosts, cpus) if len(hosts) > 1 else f"{self.root}/{hosts[0]}-{cpus}"
        if path not in self._trees:
            names = list(map(os.fsencode, hosts))
            slots = (b"%s slots=%d\n" % (n, cpus * names.count(n)) for n in dict.fromkeys(names))
            tree = {
                "hosts": b"".join((name + b"\n") * cpus for name in names),
                "slots": b"".join(slots),
                "rounds": b"".join(name + b"\n" for name in names) * cpus,
            }
            self._add(path, tree)
        return path

    def launcher(self) -> str:
        """Open MPI takes a space or a colon for the end of its path, and the package may have any.

        A link also works where the run directory is mounted `noexec`.
        """
        path = f"{self.root}/launcher"
        if re.search(r"[\s:]", path):
            return f"{SCRIPTS}/launch"
        if path not in self._trees:
            self._add(path, {"launch": f"{SCRIPTS}/launch"})
        return f"{path}/launch"

    def hwloc_root(self, cpus: bytes) -> str:
        """A view of this machine in which it has only those CPUs.

        Launchers bind ranks by what hwloc finds there, and pay no heed to their own affinity.
        """
        path = self._path(cpus)
        if path not in self._trees:
            tree: dict[str, bytes | str] = dict(_links("", "proc", "sys"))
            tree |= _links("sys", "bus", "devices", "fs")
            tree |= _links("sys/bus", "cpu")
            tree |= _links("sys/devices", "system")
            tree |= _links("sys/devices/system", "cpu")
            kept = [
                "proc/cpuinfo",
                "proc/meminfo",
                *(f"{_CPUS}/cpu{int(n)}" for n in cpus.split(b",")),
            ]
            tree |= ((each, f"/{each}") for each in kept)
            tree |= dict.fromkeys([f"{_CPUS}/possible", f"{_CPUS}/online"], cpus + b"\n")
            self._add(path, tree)
        return path

    def _path(self, *key: object) -> str:
        from hashlib import blake2b  # slow to import, and most jobs have one host

        return f"{self.root}/{blake2b(ascii(key).encode(), digest_size=6).hexdigest()}"

    def _add(self, path: str, tree: _Tree) -> None:
        self._trees[path] = tree
        with suppress(OSError):  # most jobs read none of it, and the next check tries again
            self._directory.check()  # which writes it, unless another user has taken the name

    def _restore(self) -> None:
        for path, tree in self._trees.items():
            with suppress(OSError):
                if not os.path.lexists(f"{path}/{next(reversed(list(tree)))}"):
                    _write(path, tree)

    def keep_only(self, named: bytes) -> None:
        """Removes those whose paths are not in that text."""
        for path in [each for each in self._trees if os.fsencode(each) not in named]:
            del self._trees[path]
            scratch.remove(path)


def _write(directory: str, tree: _Tree) -> None:
    """The last entry is there only if all are."""
    for name, contents in tree.items():
        make_directory(os.path.dirname(path := f"{directory}/{name}"))
        if isinstance(contents, str):
            with suppress(FileExistsError):
                os.symlink(contents, path)
        else:
            with open(f"{path}.new", "wb") as file:
                file.write(contents)
            os.rename(f"{path}.new", path)
