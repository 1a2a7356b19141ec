"""Makes a controller's fleet. A pool with no pilots never pays for importing it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sexton.controller.controller import Controller
from sexton.controller.server import Server
from sexton.model.nodes import ControllerSettings

if TYPE_CHECKING:
    from sexton.controller.pilots.manager import PilotManager


def make(
    controller: Controller,
    server: Server,
    settings: ControllerSettings,
    state: str | None,
    home: str,
    on_child: Callable[[int], None] = lambda pid: None,
) -> "PilotManager":
    from sexton.controller.pilots.files import PilotFiles
    from sexton.controller.pilots.manager import PilotManager

    return PilotManager(controller, PilotFiles(server, settings, state, home), on_child)
