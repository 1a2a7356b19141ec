"""A Pilot, as its user holds it."""

import time
from contextlib import suppress
from typing import Any

from sexton.client.connection import Connection
from sexton.model.pilots import FINAL_PILOT, PilotState, PilotStopMode
from sexton.protocol.client import StopPilot

_KILL_S = 40.0  # more than Slurm's usual time from SIGTERM to SIGKILL


class Pilot:
    """An allocation from an engine, with an agent on each of its nodes."""

    __module__ = "sexton"

    def __init__(self, connection: Connection, pilot_id: int) -> None:
        self._connection = connection
        self._id = pilot_id

    def __repr__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"<sexton.Pilot {self._id} on {self._view['engine']}: {self.state}{reason}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pilot) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return self._id

    @property
    def _view(self) -> dict[str, Any]:
        return self._connection.session.pilots[self._id]

    @property
    def id(self) -> int:
        """The pilot's number, as `sexton pilot list` shows it."""
        return self._id

    @property
    def state(self) -> PilotState:
        """`pending`, `running`, `stopping`, `done`, `killed` or `failed`."""
        state: PilotState = self._view["state"]
        return state

    @property
    def reason(self) -> str | None:
        """Why the pilot waits, is stopping or has ended, often in the engine's words."""
        reason: str | None = self._view["reason"]
        return reason

    def cancel(self, *, drain: bool = False) -> bool:
        """Asks its agents to cancel their jobs, or with `drain` to let them finish, and to leave.

        It never blocks or turns into a kill, and returns False if the pilot had already ended.
        """
        return self._stop("drain" if drain else "cancel")

    def kill(self) -> bool:
        """Ends the pilot and its jobs by force, even during a cancel. It never blocks."""
        return self._stop("kill")

    def _stop(self, stop_mode: PilotStopMode) -> bool:
        if is_live := self.state not in FINAL_PILOT:
            self._connection.send(StopPilot(stop_mode, self._id))
        return is_live

    def wait(self, timeout: float | None = None) -> PilotState:
        """Returns the final state, once the engine says that the allocation is gone."""
        is_open = self._connection.wait_for_pilots(lambda: self.state in FINAL_PILOT, timeout)
        if self.state in FINAL_PILOT:
            return self.state
        if not is_open:
            raise RuntimeError(f"the pool has ended, and pilot {self._id} was last {self.state}")
        raise TimeoutError(f"pilot {self._id} is still {self.state}")


def end_all(pilots: list[Pilot], timeout_s: float | None) -> None:
    """Cancels them, and kills what is left at the timeout or at a Ctrl-C."""

    def wait(limit_s: float | None) -> None:
        deadline = None if limit_s is None else time.monotonic() + limit_s
        with suppress(TimeoutError, RuntimeError):
            for pilot in pilots:
                pilot.wait(deadline and max(0, deadline - time.monotonic()))

    try:
        for pilot in pilots:
            pilot.cancel()
        wait(timeout_s)
    finally:
        for pilot in pilots:
            pilot.kill()
        wait(_KILL_S)
