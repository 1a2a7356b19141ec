"""A job's environment on another machine: its submitter's, with what the node and set-up lines add.

In rising order of strength: a host's login, the submitter, what the scheduler and the site's prolog
set, and the set-up lines. What only the shell that added the pilot had reaches no job. Lists of
directories are merged. What describes a machine or an allocation is always the node's.
"""

import os
import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

from sexton.agent.set_up_text import SetUpText
from sexton.model import set_up

_JobEnv = dict[bytes, bytes]

_OF_ALLOCATION = re.compile(rb"(SLURMD?|PBS|LSB|PMIX?)_(?!MCA_).*|TMPDIR")
# Several are common words, so they count only beside the variable that marks a Grid Engine job.
_OF_GRID_ENGINE = re.compile(
    rb"SGE_(?!ROOT|CELL|\w+_PORT).*|JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|PE(_HOSTFILE)?"
    rb"|QUEUE|REQUEST|REQNAME|RESTARTED|ENVIRONMENT|ARC|TMP|QRSH_.*"
)
_GRID_ENGINE_MARKS = (b"SGE_JOB_SPOOL_DIR", b"SGE_O_HOST", b"NSLOTS", b"PE_HOSTFILE")
_OF_DEVICES = re.compile(
    rb"(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
_OF_LOGIN = re.compile(
    rb"HOSTNAME|SSH_.*|(WAYLAND_)?DISPLAY|XAUTHORITY|KRB5CCNAME|DBUS_SESSION_BUS_ADDRESS"
    rb"|XDG_(RUNTIME_DIR|SESSION_.*|SEAT|VTNR)|TMUX(_PANE)?|STY|GPG_(TTY|AGENT_INFO)"
)
_CREDENTIAL_FILES = (b"KRB5CCNAME", b"XAUTHORITY")
_OF_ACCOUNT = (b"HOME", b"USER", b"LOGNAME", b"SHELL", b"MAIL")
_OF_SHELL = re.compile(rb"_|SHLVL|(OLD)?PWD|sexton_.*")
_NOTES = re.compile(os.fsencode(f"{set_up.CHANGED}.*|{set_up.INHERITED}"))
# Not all that end in PATH: CUDA_PATH and MODEL_PATH name one directory.
_LIST = re.compile(
    rb"(|MAN|INFO|C|F|PYTHON|CLASS|MODULE|NLS|GO)PATH|LD_PRELOAD|PERL5LIB|R_LIBS(_USER|_SITE)?"
    rb"|(\w*(LIBRARY|INCLUDE|FRAMEWORK|PLUGIN)|LD_RUN|PKG_CONFIG|CMAKE_(PREFIX|MODULE)|ACLOCAL|NODE"
    rb"|GEM|JULIA_(LOAD|DEPOT))_PATH|XDG_(DATA|CONFIG)_DIRS|TEXINPUTS|LOADEDMODULES|_LMFILES_"
)
# In these an empty entry stands for the system's directories, and not for the current one.
_WITH_DEFAULTS = (b"MANPATH", b"INFOPATH", b"TEXINPUTS")


def _entries(value: bytes | None) -> list[bytes]:
    return value.split(b":") if value else []


def _insert_in_place(entries: list[bytes], entry: bytes, following: list[bytes]) -> None:
    """Before the first that follows it on the node, and so behind the submitter's own."""
    if entry not in entries:
        places = (entries.index(each) for each in following if each in entries)
        entries.insert(next(places, len(entries)), entry)


class NodeEnvironment:
    def __init__(self, own: Mapping[bytes, bytes], never_added: Collection[bytes] = ()) -> None:
        """`own` is the agent's. Only a set-up line may give jobs the variables `never_added`."""
        notes = {os.fsdecode(name): value for name, value in own.items() if _NOTES.fullmatch(name)}
        self._own = own = {k: v for k, v in own.items() if not _NOTES.fullmatch(k)}
        self._text = SetUpText(set_up.unpack(notes.get(set_up.LINES, b"")), own)
        self._was = {
            os.fsencode(name.removeprefix(set_up.WAS)): value
            for name, value in notes.items()
            if name.startswith(set_up.WAS)
        }
        changed = {*notes.get(set_up.CHANGED, b"").split(), *self._was}
        self._changed = {name for name in changed if not _OF_SHELL.fullmatch(name)}
        self._checksums = set(filter(None, notes.get(set_up.INHERITED, b"").decode().split(".")))
        self._is_same_machine = set_up.machine_checksum() in self._checksums
        ids = (b"SLURM_JOB_ID", b"JOB_ID")
        self._is_same_allocation = any(self._is_inherited(name, own.get(name)) for name in ids)
        before = {name: own[name] for name in own.keys() - changed} | self._was
        # An agent that was started by hand has its user's shell, and no node's word on anything.
        self._added = {
            name: value
            for name, value in (before if set_up.INHERITED in notes else {}).items()
            if not (_OF_SHELL.fullmatch(name) or name.startswith(b"SEXTON_") or name in never_added)
            if not self._is_inherited(name, value)
        }

    def _is_inherited(self, name: bytes, value: bytes | None) -> bool:
        """Whether the shell that added the pilot had it."""
        return value is not None and set_up.checksum(name, value) in self._checksums

    def merge(self, submitters: Mapping[bytes, bytes]) -> _JobEnv:
        env = {name: value for name, value in submitters.items() if not _NOTES.fullmatch(name)}
        self._replace_descriptions(env)
        for name, value in self._added.items():
            self._add(env, name, value)
        self._apply_set_up(env, submitters)
        return env

    def _replace_descriptions(self, env: _JobEnv) -> None:
        own, home = self._own, env.get(b"HOME")
        grid_engine = any(mark in each for mark in _GRID_ENGINE_MARKS for each in (env, own))
        for name in env.keys() | own.keys():
            value = own.get(name)
            is_foreign = not self._is_same_machine and self._is_inherited(name, value)
            if _OF_DEVICES.fullmatch(name):
                value = None if is_foreign and not self._is_same_allocation else value
            elif _OF_LOGIN.fullmatch(name):
                if self._is_same_machine and name not in self._added:
                    continue
                if value is None or is_foreign:
                    value = self._for_login_variable(name, env.get(name))
            elif name in _OF_ACCOUNT:
                if self._checksums or value is None:  # a cluster has one account on all nodes
                    continue
            elif name == b"TMPDIR":
                value = None if is_foreign and not os.path.isdir(own[name]) else value
            elif not (
                _OF_ALLOCATION.fullmatch(name) or (grid_engine and _OF_GRID_ENGINE.fullmatch(name))
            ):
                continue
            if value is None:
                env.pop(name, None)
            else:
                env[name] = value
        if b"HOST" in env and b"HOSTTYPE" in env:  # csh's name for the machine, or a common word
            env[b"HOST"] = os.fsencode(os.uname().nodename)
        if home and home != env[b"HOME"]:
            for name in [each for each in env if re.fullmatch(rb"XDG_\w+_HOME", each)]:
                if env[name].startswith(home + b"/") and not os.path.isdir(env[name]):
                    del env[name]

    def _for_login_variable(self, name: bytes, submitters: bytes | None) -> bytes | None:
        """The node has none of its own. Credentials on a shared file system still serve."""
        if submitters and name == b"HOSTNAME":
            return os.fsencode(os.uname().nodename)
        path = (submitters or b"").removeprefix(b"FILE:").removeprefix(b"DIR:")
        is_shared = path.startswith(b"/") and not path.startswith((b"/tmp/krb5cc", b"/run/"))
        return (
            submitters if name in _CREDENTIAL_FILES and is_shared and os.path.exists(path) else None
        )

    def _add(self, env: _JobEnv, name: bytes, value: bytes) -> None:
        """A scheduler changes what it was given on purpose. A login only has defaults."""
        theirs = _entries(value)
        inherited = [each for each in theirs if self._is_inherited(name, each)]
        if not (_LIST.fullmatch(name) or (inherited and len(theirs) > 1)):
            if self._checksums or name not in env:
                env[name] = value
            return
        entries = self._start_of_list(env, name, theirs)
        for at, entry in enumerate(theirs):
            if entry and entry not in inherited:
                _insert_in_place(entries, entry, theirs[at + 1 :] if self._checksums else [])
        self._store(env, name, entries)

    def _start_of_list(self, env: _JobEnv, name: bytes, theirs: list[bytes]) -> list[bytes]:
        return _entries(env.get(name)) or [b""] * (name in _WITH_DEFAULTS and b"" in theirs)

    def _store(self, env: _JobEnv, name: bytes, entries: list[bytes]) -> None:
        if any(entries):
            env[name] = b":".join(entries)
        elif env.get(name):
            del env[name]

    def _apply_set_up(self, env: _JobEnv, submitters: Mapping[bytes, bytes]) -> None:
        text, own = self._text, self._own
        for name in text.unset | self._was.keys() - own.keys():
            if name not in own or name in self._changed:
                env.pop(name, None)
        for name in own.keys() | env.keys():
            value = own.get(name)
            if _OF_SHELL.fullmatch(name):
                continue
            if self._is_list(name):
                if value == b"" and name in self._changed | text.assigned:
                    env[name] = b""
                else:
                    self._store(env, name, self._merge_list(env, name, submitters))
            elif value is not None and (
                name in self._changed
                or name in text.assigned
                or (name not in env and text.loads(value) and not _OF_LOGIN.fullmatch(name))
            ):
                env[name] = value

    def _is_list(self, name: bytes) -> bool:
        if _LIST.fullmatch(name):
            return True
        was, now = self._was.get(name, b""), self._own.get(name, b"")
        has_grown = was.startswith(b"/") and b":%s:" % was in b":%s:" % now
        return has_grown or (name in self._text.extended and now.lstrip(b":").startswith(b"/"))

    def _merge_list(
        self, env: _JobEnv, name: bytes, submitters: Mapping[bytes, bytes]
    ) -> list[bytes]:
        """Does to the submitter's list what the lines did to the node's."""
        text, after = self._text, _entries(self._own.get(name))
        before = _entries(self._was.get(name)) if name in self._changed else after
        # To assign a list adds its entries. It takes none of the submitter's away.
        removed = set() if name in text.assigned else set(before) - set(after)
        entries = [
            each
            for each in self._start_of_list(env, name, after)
            if each in after or not (each in removed or text.removes(name, each))
        ]
        blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
        kept = [at for _, start, size in blocks for at in range(start, start + size)]
        is_appended = name in text.appended or (not kept and after[:1] == [b""])
        front = []
        for at, entry in enumerate(after):
            if not entry:
                continue
            if at in kept:  # it may be there only because the pilot's shell had it loaded already
                if entry not in _entries(submitters.get(name)) and text.names(entry):
                    if name not in text.appended:
                        front.append(entry)
                    elif entry not in entries:
                        entries.append(entry)
            elif at < kept[0] if kept else not is_appended:
                front.append(entry)
            else:
                _insert_in_place(entries, entry, after[at + 1 :])
        return [*dict.fromkeys(front), *(each for each in entries if each not in front)]

    def first_on_python_path(self, submitters: Mapping[bytes, bytes]) -> list[bytes]:
        """The directories that the set-up lines put before the submitter's PYTHONPATH."""
        env = {b"PYTHONPATH": b":".join([b"\0", *_entries(submitters.get(b"PYTHONPATH"))])}
        entries = self._merge_list(env, b"PYTHONPATH", submitters)
        return entries[: entries.index(b"\0")]
