"""What a link has last heard of each pilot."""

import threading
from typing import Any


class PilotCache:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.views: dict[int, dict[str, Any]] = {}
        self.own: list[int] = []
        self.closed = False

    def update(self, views: list[dict[str, Any]]) -> None:
        with self.changed:
            self.views |= {view["id"]: view for view in views}
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
