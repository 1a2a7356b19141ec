"""Passes each piece of a stream from its job to its reader, and the reader's answer back.

Nothing of it is stored. The job repeats a request that is not answered, as any client does.
"""

from sexton.controller.operations import Operation
from sexton.controller.requests.context import RequestContext
from sexton.protocol.client import Pull, Yield, Yielded


def pass_on(ctx: RequestContext, attempt_id: int, piece: Yield) -> Operation:
    """Returns `wanted` and `has_room` of the answer, or None if the stream has no reader."""
    attempt, outbox = ctx.cluster.attempts.get(attempt_id), ctx.controller.outbox
    if not (attempt and (job := attempt.job)):
        return None
    reader = None
    try:
        while attempt.job:
            earlier, reader = reader, outbox.reader_of(job.id, job.owner)
            if reader is None:
                break
            if reader is not earlier:
                outbox.pulls[job.id] = None
                reader.send(Yielded(job.id, piece))
            pull = outbox.pulls.get(job.id)
            if pull and pull.index == piece.index and _answers(pull, piece):
                return pull.wanted, pull.has_room
            yield False
    finally:
        outbox.pulls.pop(job.id, None)
    return None


def _answers(pull: Pull, piece: Yield) -> bool:
    return piece.data is not None or pull.has_room or pull.wanted is None
