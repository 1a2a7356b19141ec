"""Makes ranges of the like calls that a client has submitted one after another."""

from collections.abc import Iterator

from sexton.model.jobs import MAX_RANGE, Context
from sexton.model.tasks import MAX_RANGE_ARGUMENT_BYTES, Call, CallRange, may_form_range
from sexton.protocol.client import Submit

# So few calls cost less one by one.
MIN_CALLS = 4


def _arguments(submit: Submit) -> bytes | None:
    """If it is a call that could be in a range."""
    task = submit.task
    if type(task) is Call and type(task.arguments) is bytes:
        is_alone = task.jobs or submit.after_submits or submit.numbers
        if not is_alone and len(task.arguments) <= MAX_RANGE_ARGUMENT_BYTES:
            return task.arguments
    return None


def _alike(submits: list[Submit], start: int) -> list[bytes]:
    """The arguments of the call at `start`, and of those like it that follow."""
    first, found = submits[start], []
    call, options, name = first.task, first.options, first.name
    assert type(call) is Call
    for at in range(start, min(len(submits), start + MAX_RANGE)):
        task = (submit := submits[at]).task
        if (arguments := _arguments(submit)) is None:
            break
        assert type(task) is Call
        is_same = task.function == call.function and task.reusable == call.reusable
        if not (is_same and task.shared == call.shared):
            break
        if submit.options != options or submit.name != name:
            break
        found.append(arguments)
    return found


def join(submits: list[Submit], context: Context) -> Iterator[Submit]:
    """Only this may make a range that stands for several submits."""
    at = 0
    while at < len(submits):
        submit, arguments = submits[at], []
        call = submit.task
        may_begin = at + MIN_CALLS <= len(submits) and _arguments(submit) is not None
        if may_begin and may_form_range(submit.options, context):
            arguments = _alike(submits, at)
        if type(call) is Call and len(arguments) >= MIN_CALLS:
            params = [each.params for each in submits[at : at + len(arguments)]]
            calls = CallRange(call.function, arguments, call.reusable, call.shared, serial_step=1)
            calls.params = params if any(params) else []
            yield Submit(calls, submit.options, submit.name)
            at += len(arguments)
        else:
            if type(call) is CallRange:
                call.serial_step = 0
            yield submit
            at += 1
