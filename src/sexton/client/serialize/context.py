"""What jobs take over from their client: directory, environment and import path."""

import ctypes
import os
import subprocess
import sys
from _blake2 import blake2b  # hashlib loads OpenSSL, which takes longer than a first job
from typing import Any

import msgspec
from msgspec import structs

from sexton.contain.containment import MARK_PREFIX
from sexton.model.jobs import Context

_environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# `os.getcwd` lets go of the GIL, and a change of threads at each submit costs more than the submit.
_getcwd = ctypes.PyDLL(None).getcwd
_getcwd.argtypes, _getcwd.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_char_p
_BUFFER_BYTES = 4096
_buffer = ctypes.create_string_buffer(_BUFFER_BYTES)  # the GIL is held until it has been copied
_ADDRESS = ctypes.addressof(_buffer)


class ContextCache:
    def __init__(self, **fixed: Any) -> None:
        """`fixed` are the fields of the context that do not follow the process."""
        self._fixed = fixed
        self._seen: tuple[bytes, dict[bytes, bytes], list[str], Context] | None = None

    def add(self, **fixed: Any) -> None:
        if (now := self._fixed | fixed) != self._fixed:
            self._fixed, self._seen = now, None

    def now(self) -> Context:
        """The same object for as long as nothing has changed."""
        cwd, seen = _getcwd(_ADDRESS, _BUFFER_BYTES) or os.getcwdb(), self._seen
        if "multiprocessing.managers" in sys.modules and "authkey" not in self._fixed:
            self.add(authkey=bytes(sys.modules["multiprocessing"].current_process().authkey))
            seen = None
        if seen is None or seen[0] != cwd or seen[1] != _environ or seen[2] != sys.path:
            env, path = dict(_environ), list(sys.path)
            seen = self._seen = cwd, env, path, self._describe(cwd, env, path)
        return seen[3]

    def _describe(self, cwd: bytes, env: dict[bytes, bytes], path: list[str]) -> Context:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        context = Context(
            id=0,
            cwd=cwd,
            # A mark says whose descendant a process is. It is the agent's to pass on.
            env={k: v for k, v in env.items() if not k.startswith(MARK_PREFIX.encode())},
            python=os.fsencode(sys.executable),
            flags=list(map(os.fsencode, flags)),
            path=[os.path.abspath(os.fsencode(entry)) for entry in path if isinstance(entry, str)],
            argv=list(map(os.fsencode, map(str, sys.argv))),
            version="{}.{}".format(*sys.version_info),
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
