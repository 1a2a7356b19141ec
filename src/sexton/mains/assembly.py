"""Puts a controller's process together. Its two kinds extend this."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from sexton.contain.startup import say
from sexton.controller.controller import Controller
from sexton.controller.lifecycle import Lifecycle
from sexton.controller.requests.context import RequestContext
from sexton.controller.server import Server
from sexton.core.state import Unsaved
from sexton.model.nodes import ControllerSettings
from sexton.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from sexton.controller.pilots.manager import PilotManager

# With a journal, a client that is this far behind in its reading is cut off. It will ask again.
_MAX_BACKLOG = 256 << 20


class ControllerProcess(Lifecycle):
    def __init__(
        self,
        controller: Controller,
        settings: ControllerSettings,
        state: str | None,
        run_dir: str,
    ) -> None:
        super().__init__(controller, settings.owner)
        self.settings = settings
        self.ctx = RequestContext(self, self.pilot_manager)
        self.server = Server(self.ctx, settings.lease_s, _MAX_BACKLOG if state else math.inf)
        self.run_directory = RunDirectory(controller.loop, run_dir)
        self._places = state, run_dir
        self._pilot_manager: PilotManager | None = None
        controller.commit_listeners.append(_log_node_troubles)

    def pilot_manager(self) -> "PilotManager":
        """It is made when the first pilot is, as it needs keys and much that is slow to import."""
        if self._pilot_manager is None:
            from sexton.controller.pilots import files, manager

            with suppress(OSError):  # the pilot is refused, with the reason
                self.run_directory.check()
            pilot_files = files.PilotFiles(self.server.open_remote, self.settings, *self._places)
            self._pilot_manager = manager.PilotManager(self.controller, pilot_files, self.on_child)
        return self._pilot_manager

    def on_child(self, pid: int) -> None:
        """The engines' process has been started."""

    def close_pilot_manager(self) -> None:
        if self._pilot_manager:
            self._pilot_manager.close()


def _log_node_troubles(committed: Unsaved) -> None:
    for event in committed.entries if committed.nodes else ():
        if event.type in ("drain", "lost", "bug") and event.detail:
            say(f"node {event.node}: {event.type}: {', '.join(event.detail.values())}")
