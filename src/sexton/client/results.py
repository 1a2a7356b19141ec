"""Turns how a job ended into what its `result()` returns or raises."""

import os
import re
import subprocess
import sys
import traceback
from itertools import chain, repeat
from typing import Any

from sexton.client import errors
from sexton.client.job import Job
from sexton.model.jobs import Final
from sexton.model.units import printable, short_name, show_returncode, show_size
from sexton.store.client_store import ResultFiles
from sexton.wire import value_files
from sexton.worker.job_arguments import StreamEnd

_STDERR_TAIL_BYTES = 200
_CANCELLED = {"kill": "killed", "preempted": "preempted, as its allocation ended"}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HEAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first.*$", re.MULTILINE)
_CALLERS = ("_call", "_run_user_code", "_run_quickly")  # in the worker
_WORKER = os.path.join("sexton", "worker", "")


def describe(final: Final) -> str:
    """Briefly, why a job did not end `done`."""
    outcome = final.outcome
    if final.state == "cancelled":
        text = _CANCELLED.get(final.reason or "", "cancelled")
    elif final.reason == "timeout":
        text = "timed out"
    elif final.reason == "memory":
        text = f"passed its memory limit, at {show_size(outcome.peak_bytes)}"
    elif final.reason == "lost" and final.attempts == 1 and outcome.error:
        text = f"lost, and not reentrant: {outcome.error}"
    elif outcome.error:
        text = outcome.error.partition("\n")[0]
    else:
        returncode = outcome.returncode or 0
        text = ("killed by " if returncode < 0 else "") + show_returncode(returncode)
    return text + (f", after {final.attempts} attempts" if final.attempts > 1 else "")


def with_traceback(error: BaseException, text: str) -> BaseException:
    if text:
        error.__cause__ = errors.RemoteTraceback(text)
    return error


def _threads(dump: str, *, crashed: bool) -> list[traceback.StackSummary]:
    """The user's frames in faulthandler's dump. First is the crashed thread, or the call's."""
    _, *pieces = _HEAD.split(dump)
    found = []
    for kind, text in zip(pieces[::2], pieces[1::2], strict=True):
        frames = [(path, int(line), name, None) for path, line, name in _FRAME.findall(text)][::-1]
        ours = [at for at, (path, _, name, _) in enumerate(frames) if _WORKER in path]
        calls = [at for at in ours if frames[at][2] in _CALLERS]
        users = [each for each in frames[calls[-1] + 1 if calls else 0 :] if _WORKER not in each[0]]
        is_first = kind != "Thread" if crashed else bool(calls)
        found += [(not is_first, traceback.StackSummary.from_list(users))] * bool(users)
    return [stack for _, stack in sorted(found, key=lambda pair: pair[0])]


def _as_traceback(stacks: list[traceback.StackSummary]) -> str:
    heads = chain(["Stack"], repeat("Another thread"))
    pairs = zip(heads, ("".join(stack.format()) for stack in stacks), strict=False)
    return "".join(f"{head} (most recent call last):\n{text}" for head, text in pairs)


def of_dependency(job: Job[Any], message: str) -> BaseException:
    """Its cause is the error of the first job that failed, however long the chain."""
    ended = (each for each in job._inputs if each._is_over() and each.state != "done")
    if (earlier := next(ended, None)) is None:
        return errors.JobError(message)
    cause = None if earlier.cancelled() else earlier.exception()
    first = getattr(cause, "_first", None)
    if first is None:
        how = "was cancelled" if cause is None else f"raised {type(cause).__name__}: {cause}"
        first = short_name(printable(f"{earlier._title()} {how}")), cause
    error = errors.JobError(f"{message}; the first cause is that {first[0]}")
    error.__cause__, vars(error)["_first"] = first[1], first
    return error


def _error(job: Job[Any], final: Final) -> BaseException:
    message = f"{job._title()}: {describe(final)}"
    if final.reason == "lost":
        return errors.JobLost(message)
    if final.reason == "memory":
        return errors.OutOfMemory(message)
    if final.reason == "dependency":
        return of_dependency(job, message)
    if final.reason == "prolog":
        return errors.JobError(message)
    if final.reason == "exception":
        kind = errors.PicklingFailed if final.outcome.is_unpicklable else errors.JobError
        return with_traceback(kind(message), final.outcome.error.partition("\n")[2])
    crashed = final.reason != "timeout"
    if stacks := _threads(final.outcome.stack, crashed=crashed):
        frame = stacks[0][-1]
        message += f", in {frame.name} at {os.path.basename(frame.filename)}:{frame.lineno}"
    error = errors.JobCrashed(message) if crashed else errors.JobTimeout(message)
    return with_traceback(error, _as_traceback(stacks))


def _last_exception(trace: str) -> str:
    """Its type and message, which follow the last frame of a traceback."""
    text = re.split(r"(?m)^  File .*\n(?:   .*\n)*", trace)[-1]
    return printable(" ".join(text.split())[:1000])


def read_call(job: Job[Any], final: Final, store: ResultFiles) -> Any:
    outcome = final.outcome
    if outcome.notes:
        from sexton.script import copies

        copies.warn_of(outcome.notes)
    if outcome.value is None or final.reason not in (None, "exception"):
        raise _error(job, final)
    try:
        value = store.load(outcome.value)
    except value_files.Unreachable:
        raise
    except Exception as error:
        what = "exception" if final.reason else "result"
        problem = f"unpickled: {error!r}"
        if isinstance(error, value_files.Removed):
            problem = f"read: {error}"
        message = f"{job._title()}: its {what} could not be {problem}"
        if final.reason:
            message += f"; it raised {_last_exception(outcome.error)}"
        failure = errors.JobError(message)
        failure.__cause__ = error
        raise with_traceback(failure, outcome.error)  # noqa: B904 (both causes are set above)
    if final.reason:
        _explain_missing_global(value, outcome.error)
        raise with_traceback(value, outcome.error)
    if type(value) is StreamEnd:
        job._stream_end = value
        return value.returned
    return value


def _explain_missing_global(error: BaseException, trace: str) -> None:
    kinds = {NameError: "", KeyError: "globals()", AttributeError: "module '__main__'"}
    is_lookup = any(isinstance(error, kind) and sign in trace for kind, sign in kinds.items())
    found = is_lookup and re.search(r"'((?!__main__)\w+)'", str(error))
    if found and found[1] in vars(sys.modules["__main__"]):
        error.add_note(
            f"The script has the global {found[1]!r}, but workers get only those that a function's "
            "code names. Pass it as an argument, or use sexton.Pool(import_main=True)."
        )


def read_command(args: Any, job: Job[Any], final: Final, store: ResultFiles) -> Any:
    stdout, stderr = final.outcome.output("stdout"), final.outcome.output("stderr")
    try:
        output = store.read(stdout), store.read(stderr)
    except value_files.Removed as error:
        ended = describe(final) if final.reason else "it succeeded"
        message = f"{job._title()}: {ended}, but its output could not be read: {error}"
        raise errors.JobError(message) from None
    return command_result(args, job, final, *output)


def command_result(
    args: Any, job: Job[Any], final: Final, stdout: bytes, stderr: bytes
) -> subprocess.CompletedProcess[bytes]:
    if final.reason is None:
        return subprocess.CompletedProcess(args, 0, stdout, stderr)
    if final.reason not in ("exit", "signal"):
        error = _error(job, final)
        vars(error).update(stdout=stdout, stderr=stderr)
        raise error
    kind = errors.CommandCrashed if final.reason == "signal" else errors.CommandFailed
    failure = kind(final.outcome.returncode or 0, args, stdout, stderr)
    failure.message = f"{job._title()}: {describe(final)}"
    if tail := stderr[-_STDERR_TAIL_BYTES:].strip():
        failure.message += f": {printable(tail.splitlines()[-1].decode(errors='replace'))}"
    raise failure
