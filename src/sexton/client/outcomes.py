"""Turns how a job ended into what its `result()` returns or raises."""

import subprocess
from typing import Any

from sexton.client import errors
from sexton.client.job import Job
from sexton.model.jobs import Value
from sexton.model.messages import Final
from sexton.model.units import printable, show_returncode

_LAST_WORDS = 200


def describe(final: Final) -> str:
    """A few words on why a job did not end `done`."""
    outcome = final.outcome
    if final.state == "cancelled":
        words = "killed" if final.reason == "kill" else "cancelled"
    elif final.reason == "timeout":
        words = "timed out"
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
    if final.reason != "exception":
        return errors.JobCrashed(message)
    kind = errors.PicklingFailed if "be pickled" in describe(final) else errors.JobError
    return with_traceback(kind(message), final.outcome.error.partition("\n")[2])


def read_call(job: Job[Any], final: Final, directory: str) -> Any:
    from sexton.wire import values

    outcome = final.outcome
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


def _contents(value: Value, directory: str) -> bytes:
    if isinstance(value, bytes):
        return value
    with open(f"{directory}/{value[0]}", "rb") as file:
        return file.read()


def read_command(
    args: Any, job: Job[Any], final: Final, directory: str
) -> subprocess.CompletedProcess[bytes]:
    outcome = final.outcome
    stdout, stderr = _contents(outcome.stdout, directory), _contents(outcome.stderr, directory)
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
