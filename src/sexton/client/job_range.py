"""The handle of a range of calls. It makes a `Job` only for what there is something to say of."""

import threading
from typing import Any, Protocol

from sexton.client.job import Job, JobControl
from sexton.model.jobs import ArrayRecord
from sexton.protocol import client as cp


class RangeControl(JobControl, Protocol):
    def send(self, message: ArrayRecord) -> None: ...


class RangeListener(Protocol):
    """It learns of each place in the range once."""

    def on_member(self, calls: "JobRange", place: int, job: Job[Any]) -> None:
        """This job stands for that call from now on. It need not have ended."""

    def on_ended(self, calls: "JobRange", places: range, job: Job[Any]) -> None:
        """These calls have ended as this job has. Its result is the list of theirs."""


class JobRange:
    def __init__(
        self, pattern: Job[Any], control: RangeControl, arguments: list[bytes], to: RangeListener
    ) -> None:
        """`pattern` is what each of its jobs would be as it is submitted."""
        self.id: int | None = None  # of the first
        self.arguments = arguments
        self._pattern = pattern
        self._control = control
        self._listener = to
        self._lock = threading.RLock()
        self._is_withdrawn = False

    def withdraw(self) -> None:
        """Cancels the calls that have not begun."""
        with self._lock:
            self._is_withdrawn = True
            if self.id is not None:
                self._control.send(cp.Stop("withdraw", [self.id], len(self.arguments)))

    def on_accepted(self, job_id: int) -> None:
        with self._lock:
            self.id = job_id
            if self._is_withdrawn:
                self.withdraw()

    def new_job(self, place: int) -> Job[Any]:
        like = self._pattern
        job: Job[Any] = Job(self._control, like._origin, like._name, like._reader, like._holds)
        job._group, job._id = like._group, self.id and self.id + place
        return job

    def member(self, place: int) -> Job[Any]:
        self._listener.on_member(self, place, job := self.new_job(place))
        return job

    def on_ended(self, places: range, job: Job[Any]) -> None:
        self._listener.on_ended(self, places, job)
