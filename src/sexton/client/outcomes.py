"""Turns how a job ended into what its `result()` returns or raises."""

import subprocess
import sys
from contextlib import suppress
from typing import Any

from sexton.client import errors
from sexton.client.job import Job
from sexton.model.jobs import Outcome, Stream, Value
from sexton.model.requests import Final
from sexton.model.units import printable, show_returncode, show_size

_LAST_WORDS = 200


def describe(final: Final) -> str:
    """A few words on why a job did not end `done`."""
    outcome = final.outcome
    if final.state == "cancelled":
        words = "killed" if final.reason == "kill" else "cancelled"
    elif final.reason == "timeout":
        words = "timed out"
    elif final.reason == "memory":
        words = f"passed its memory limit, at {show_size(outcome.peak_bytes)}"
    elif final.reason == "lost" and final.attempts == 1 and outcome.error:
        words = f"lost, and not reentrant: {outcome.error}"
    elif outcome.error:
        words = outcome.error.partition("\n")[0]
    else:
        returncode = outcome.returncode or 0
        words = ("killed by " if returncode < 0 else "") + show_returncode(returncode)
    return words + (f", after {final.attempts} attempts" if final.attempts > 1 else "")


def with_traceback(error: BaseException, text: str) -> BaseException:
    if text:
        error.__cause__ = errors.RemoteTraceback(text)
    return error


def _error(job: Job[Any], final: Final) -> BaseException:
    message = f"{job._title()}: {describe(final)}"
    if final.reason == "timeout":
        return errors.JobTimeout(message)
    if final.reason == "lost":
        return errors.JobLost(message)
    if final.reason == "memory":
        return errors.OutOfMemory(message)
    if final.reason in ("prolog", "dependency"):
        return errors.JobError(message)
    if final.reason != "exception":
        return errors.JobCrashed(message)
    kind = errors.PicklingFailed if "be pickled" in describe(final) else errors.JobError
    return with_traceback(kind(message), final.outcome.error.partition("\n")[2])


def read_call(job: Job[Any], final: Final, directory: str) -> Any:
    from sexton.wire import values

    outcome = final.outcome
    if (outcome.stdout or outcome.stderr or outcome.ranks) and not (job._found or job._looked_up):
        _print(outcome, directory)
    if outcome.value is None or final.reason not in (None, "exception"):
        raise _error(job, final)
    try:
        value = values.load(outcome.value, directory, values.KEEP_OWN_CLASSES, copy=True)
    except Exception as error:
        what = "exception" if final.reason else "result"
        message = f"{job._title()}: its {what} could not be unpickled: {error!r}"
        failure = errors.JobError(message)
        failure.__cause__ = error
        raise with_traceback(failure, outcome.error)  # noqa: B904 (both causes are set above)
    if final.reason:
        raise with_traceback(value, outcome.error)
    return value


def _print(outcome: Outcome, directory: str) -> None:
    """What a function printed on a service or another machine appears here when it ends."""
    for stream, file in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        with suppress(Exception):
            print(_contents(outcome, stream, directory).decode(errors="replace"), end="", file=file)  # type: ignore[arg-type]
            file.flush()


def _contents(outcome: Outcome, stream: Stream, directory: str) -> bytes:
    def read(value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        with open(f"{directory}/{value[0]}", "rb") as file:
            return file.read()

    return b"".join(map(read, outcome.output(stream)))


def read_command(
    args: Any, job: Job[Any], final: Final, directory: str
) -> subprocess.CompletedProcess[bytes]:
    outcome = final.outcome
    stdout, stderr = (
        _contents(outcome, "stdout", directory),
        _contents(outcome, "stderr", directory),
    )
    if final.reason is None:
        return subprocess.CompletedProcess(args, 0, stdout, stderr)
    if final.reason not in ("exit", "signal"):
        error = _error(job, final)
        vars(error).update(stdout=stdout, stderr=stderr)
        raise error
    kind = errors.CommandCrashed if final.reason == "signal" else errors.CommandFailed
    failure = kind(outcome.returncode or 0, args, stdout, stderr)
    failure.message = f"{job._title()}: {describe(final)}"
    if words := stderr[-_LAST_WORDS:].strip():
        failure.message += f": {printable(words.splitlines()[-1].decode(errors='replace'))}"
    raise failure
