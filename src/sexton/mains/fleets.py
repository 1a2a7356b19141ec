"""Makes a controller's fleet. A pool with no pilots never pays for importing it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sexton.controller.controller import Controller
from sexton.controller.server import Doors
from sexton.model.nodes import Settings

if TYPE_CHECKING:
    from sexton.controller.pilots.manager import Fleet


def make(
    controller: Controller,
    doors: Doors,
    settings: Settings,
    state: str | None,
    home: str,
    on_child: Callable[[int], None] = lambda pid: None,
) -> "Fleet":
    from sexton.controller.pilots.files import Harbour
    from sexton.controller.pilots.manager import Fleet

    return Fleet(controller, Harbour(doors, settings, state, home), on_child)
