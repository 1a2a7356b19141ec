"""A slot whose worker somebody else started, and which brought its own keeper.

It waits unbound until a call for its version of Python comes, and is then set up like any other.
"""

from collections.abc import Hashable
from typing import Protocol

from sexton.agent.keeper_handle import Source
from sexton.agent.slots.base import Host
from sexton.agent.slots.worker import WorkerSlot
from sexton.model.jobs import DEFAULT_GRACE_S, Context
from sexton.protocol.agent import Assign


class Offer(Source, Protocol):
    python: str

    def dismiss(self, again: bool) -> None: ...


class ExternalSlot(WorkerSlot):
    external = True

    def __init__(self, host: Host, offer: Offer) -> None:
        super().__init__(host, None, fenced=False)
        self.python = offer.python
        self._offer = offer
        self._was_dismissed = False
        self._keeper = self._fork(offer, DEFAULT_GRACE_S)

    def bind(self, key: Hashable, fenced: bool, assign: Assign, context: Context) -> None:
        self.key, self._fenced = key, fenced
        self.renew_fence()
        self._set_up(assign, *self._surroundings(assign, context))

    def _dismiss(self, grace_s: float) -> None:
        self._was_dismissed = True
        super()._dismiss(grace_s)

    def close(self) -> None:
        """One that we retired may offer a fresh worker. One that died is over."""
        if not self.closed:
            self._offer.dismiss(again=self._was_dismissed and not self._host.is_closing)
        super().close()
