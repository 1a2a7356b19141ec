"""What jobs take over from their client: directory, environment, import path, umask and limits."""

import ctypes
import os
import subprocess
import sys
from _blake2 import blake2b  # hashlib loads OpenSSL, which takes longer than a first job
from itertools import repeat, tee
from time import monotonic
from typing import Any

import msgspec
from msgspec import structs

from sexton.contain import limits
from sexton.contain.containment import MARK_PREFIX
from sexton.model.jobs import Context

_environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# `os.getcwd` lets go of the GIL, and a change of threads at each submit costs more than the submit.
_getcwd = ctypes.PyDLL(None).getcwd
_getcwd.argtypes, _getcwd.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_char_p
_BUFFER_BYTES = 4096
_buffer = ctypes.create_string_buffer(_BUFFER_BYTES)  # the GIL is held until it has been copied
_ADDRESS = ctypes.addressof(_buffer)

# A mark says whose descendant a process is, and is the agent's to pass on. The others name one
# attempt, so each job that submits jobs would make a context of its own.
_MARK = MARK_PREFIX.encode()
_PER_ATTEMPT = (b"SEXTON_JOB", b"SEXTON_ATTEMPT", b"SEXTON_SCRATCH", b"SEXTON_RESULT")
# The limits take a system call each, so a burst of submits reads them only this often.
_LIMITS_EVERY_S = 0.0001


class _UmaskReader:
    """Only setting the umask reads it cheaply. So it is set to what it last was, and then back.

    Unless the program has changed it since, other threads therefore never have another. Iterators
    make the two calls, so that no Python thread can run between them.
    """

    def __init__(self) -> None:
        self._expect(0o077)

    def _expect(self, umask: int) -> None:
        found, to_put_back = tee(map(os.umask, repeat(umask)))
        self._swaps = zip(found, map(os.umask, to_put_back), strict=False)

    def read(self) -> int:
        found, expected = next(self._swaps)
        if found != expected:
            self._expect(found)
        return found


_read_umask = _UmaskReader().read


class ContextCache:
    def __init__(self, **fixed: Any) -> None:
        """`fixed` are the fields of the context that do not follow the process."""
        self._fixed = fixed
        self._seen: tuple[bytes, dict[bytes, bytes], list[str], Context] | None = None
        self._limits, self._limits_due = limits.read(), 0.0

    def add(self, **fixed: Any) -> None:
        if (now := self._fixed | fixed) != self._fixed:
            self._fixed, self._seen = now, None

    def now(self) -> Context:
        """The same object for as long as nothing has changed."""
        cwd, seen = _getcwd(_ADDRESS, _BUFFER_BYTES) or os.getcwdb(), self._seen
        if "multiprocessing.managers" in sys.modules and "authkey" not in self._fixed:
            self.add(authkey=bytes(sys.modules["multiprocessing"].current_process().authkey))
            seen = None
        if (time := monotonic()) >= self._limits_due:
            self._limits_due = time + _LIMITS_EVERY_S
            if (found := limits.read()) != self._limits:
                self._limits, self._seen, seen = found, None, None
        umask = _read_umask()
        if (
            seen is None
            or seen[0] != cwd
            or seen[1] != _environ
            or seen[2] != sys.path
            or seen[3].umask != umask
        ):
            env, path = dict(_environ), list(sys.path)
            seen = self._seen = cwd, env, path, self._describe(cwd, env, path, umask)
        return seen[3]

    def _describe(
        self, cwd: bytes, env: dict[bytes, bytes], path: list[str], umask: int
    ) -> Context:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        context = Context(
            id=0,
            cwd=cwd,
            env={k: v for k, v in env.items() if not (k.startswith(_MARK) or k in _PER_ATTEMPT)},
            python=os.fsencode(sys.executable),
            flags=list(map(os.fsencode, flags)),
            path=[os.path.abspath(os.fsencode(entry)) for entry in path if isinstance(entry, str)],
            argv=list(map(os.fsencode, map(str, sys.argv))),
            version="{}.{}".format(*sys.version_info),
            umask=umask,
            limits=limits.by_name(self._limits),
            **self._fixed,
        )
        if context.sources:
            fixed_in_a_worker = structs.replace(context, settings=None, sources=None, shared=())
            context.workers = _hash(fixed_in_a_worker)
        context.id = _hash(context)
        return context


def _hash(context: Context) -> int:
    digest = blake2b(msgspec.msgpack.encode(context), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
