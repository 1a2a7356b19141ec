"""How a job fails, other than by an exception of its own function."""

import pickle
import subprocess


class JobError(Exception):
    """A job failed for some other reason than an exception of its own function."""

    __module__ = "sexton"


class JobTimeout(JobError):
    """The job ran past its `timeout`, and was stopped."""

    __module__ = "sexton"


class JobCrashed(JobError):
    """The job's process exited or was killed by a signal in the middle of the call."""

    __module__ = "sexton"


class JobLost(JobError):
    """The job's keeper, agent or node died while it ran."""

    __module__ = "sexton"


class OutOfMemory(JobError):
    """The job used more memory than it asked for, and was stopped."""

    __module__ = "sexton"


class CommandFailed(JobError, subprocess.CalledProcessError):
    """A command ended with a status other than 0, or could not start."""

    __module__ = "sexton"
    message = ""

    def __str__(self) -> str:
        return self.message or super().__str__()


class CommandCrashed(CommandFailed, JobCrashed):
    """A command was killed by a signal. Either handler catches it."""


class PicklingFailed(JobError, pickle.PicklingError):
    """Also caught by code that was written for ProcessPoolExecutor."""


class NoSuchJob(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a worker: its traceback there."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def broken(message: str) -> BaseException:
    from concurrent.futures.process import BrokenProcessPool  # slow: it imports multiprocessing

    return BrokenProcessPool(message)
