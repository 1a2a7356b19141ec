"""Connections that behave like TCP: frames arrive in order, and only a suffix is ever lost."""

from collections import deque

from sexton.wire import frames


class Route:
    """The way between one machine and the controller's."""

    def __init__(self):
        self.blocked_until = {"up": 0.0, "down": 0.0}
        self.lag_s = 0.0


class End:
    """Stands in for `wire.connection.Peer`."""

    backlog = 0

    def __init__(self, party, route, direction, kinds):
        self.party = party
        self.other = None
        self.open = True
        self.receive = self.ended = None
        self._route = route
        self._direction = direction  # of what it receives
        self._decoder = frames.Decoder(kinds)
        self._coming = deque()
        self._severed = False
        party.ends.append(self)

    def send(self, messages):
        if self.open:
            party, other = self.party, self.other
            party.step("before a send")
            party.world.say(party.name, other.party.name, messages)
            other._expect(frames.encode(messages))
            party.step("after a send")

    def close(self):
        if self.open:
            self.open = False
            self.party.ends.remove(self)
            # Closing with unread data resets the connection, which loses what was on its way.
            if self._coming and self.party.world.chance(0.5):
                self.other._coming.clear()
            self.other._expect(None)

    finish = close

    def sever(self, *, told):
        """Nothing more arrives here. An end that is not told is left half open."""
        self._coming.clear()
        self._severed = True
        if told:
            self.party.later(self.party.world.delay(), self._read, None)

    def _expect(self, frame):
        if not self._severed:
            world = self.party.world
            self._coming.append(frame)
            world.clock.after(world.delay() + self._route.lag_s, self._arrive)

    def _arrive(self):
        clock, until = self.party.clock, self._route.blocked_until[self._direction]
        if self._coming and clock.now < until:
            clock.at(until, self._arrive)
        elif self._coming:
            self.party.call(self._read, (self._coming.popleft(),))

    def _read(self, frame):
        if self.open and frame is None:
            self.close()
            self.ended()
        elif self.open:
            self.receive(self._decoder.take(bytearray(frame)))


def connect(caller, hears, controller, says, route):
    """Returns the caller's end, or None if the controller cannot be reached."""
    now = caller.clock.now
    if not controller.alive or controller.frozen or now < max(route.blocked_until.values()):
        return None
    near, far = End(caller, route, "down", hears), End(controller, route, "up", says)
    near.other, far.other = far, near
    return near
