"""A job that passes its memory or its timeout runs again with the next on that ladder."""

from msgspec import structs

from sexton.core.state import JobState
from sexton.model import resources
from sexton.model.jobs import Reason


def climb(job: JobState, reason: Reason) -> bool:
    """Returns False if there is no next step for this reason."""
    options = job.options
    if reason == "memory" and (sizes := options.next_memory):
        job.options = structs.replace(options, memory=sizes[0], next_memory=sizes[1:])
        job.memory_steps += 1
    elif reason == "timeout" and (times := options.next_timeout_s):
        job.options = structs.replace(options, timeout_s=times[0], next_timeout_s=times[1:])
        job.timeout_steps += 1
    else:
        return False
    need = job.need
    job.need = resources.need_of(
        job.options, need.python, need.warm, dict(need.shared), need.brings_python
    )
    return True
