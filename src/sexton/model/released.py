"""Gives codes to the records of version 0.1.0, which held some facts only in their wording.

Whoever decodes a stored record passes it through here. No other code may match on wording.
"""

import re

from sexton.model.jobs import Outcome
from sexton.model.pilots import PilotRecord
from sexton.model.records import DrainedBy, NodeRecord

_DRAINED_BY: dict[str, DrainedBy] = {"for": "prolog", "after": "housekeeping"}


def node(record: NodeRecord) -> NodeRecord:
    if record.drain is not None and record.drained_by is None:
        by_hook = re.match(r"(for|after) job \d+, ", record.drain)
        record.drained_by = _DRAINED_BY[by_hook[1]] if by_hook else "user"
    return record


def pilot(record: PilotRecord) -> PilotRecord:
    record.ran_out |= record.reason in ("idle", "time limit")
    return record


def outcome(record: Outcome) -> Outcome:
    if record.reason == "exception" and record.value is None:
        record.is_unpicklable |= bool(re.match(r"its [^:\n]* could not be pickled", record.error))
    return record
