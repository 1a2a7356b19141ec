"""Reads a job's output from its controller, also while it runs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from sexton.model.jobs import OutputStream
from sexton.protocol.client import Query, ReadOutput

_LOOK_S = 0.1


def follow(
    ask: Callable[[Query], Any],
    job: int,
    places: dict[OutputStream, tuple[int, int]],
    *,
    wait: bool,
) -> Iterator[tuple[OutputStream, bytes]]:
    """With `wait`, until the job is final. Each new attempt's output follows the last one's.

    `places` has an offset and an attempt for each stream that is not yet read to its end.
    """
    while places:
        idle = True
        for stream, place in list(places.items()):
            answer = ask(ReadOutput(job, stream, *place))
            places[stream] = answer["offset"] + len(answer["data"]), answer["attempt"]
            if answer["data"]:
                idle = False
                yield stream, answer["data"]
                if not wait:
                    break  # one stream after the other
            elif answer["final"] or not wait:
                del places[stream]
        if idle and places and wait:
            time.sleep(_LOOK_S)
