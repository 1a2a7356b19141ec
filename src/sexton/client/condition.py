"""A `threading.Condition` that is one object until somebody waits on it. Each job has one."""

import threading
from _thread import RLock
from collections import deque
from collections.abc import Callable
from typing import Any


class Condition(RLock):  # type: ignore[misc]
    _waiters: Any = ()

    def wait(self, timeout: float | None = None) -> bool:
        self._waiters = self._waiters or deque()
        return threading.Condition.wait(self, timeout)  # type: ignore[arg-type]

    def wait_for(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        return threading.Condition.wait_for(self, predicate, timeout)  # type: ignore[arg-type]

    def notify_all(self) -> None:
        if self._waiters:
            threading.Condition.notify(self, len(self._waiters))  # type: ignore[arg-type]
