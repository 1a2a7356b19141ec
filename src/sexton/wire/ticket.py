"""What a controller hands to the agents of a pilot, through its engine."""

import msgspec

from sexton.model.nodes import NodeSetup
from sexton.wire.tls import Access


class PilotConfig(msgspec.Struct):
    """A pilot's `ticket` file: all that its agents need to know. Their key is in it."""

    access: Access
    pilot: int
    setup: NodeSetup
    python: str
    time_s: float | None
    lease_s: float
    # How long a controller's port may be closed before it is taken to be gone for good.
    closed_s: float | None
    margin_s: float | None = None
    has_tunnel: bool = False  # stdin and stdout lead to the controller; the launcher sets it
