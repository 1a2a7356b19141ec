"""Turns what faulthandler wrote in a worker into tracebacks, with their lines."""

import os
import re
import traceback

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HEAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first.*$", re.MULTILINE)
_WORKER = os.path.join("sexton", "worker", "")


def _threads(dump: str, *, crashed: bool) -> list[traceback.StackSummary]:
    """The users' frames of each thread. First is the one that crashed, or else the call's own."""
    _, *pieces = _HEAD.split(dump)
    found = []
    for kind, text in zip(pieces[::2], pieces[1::2], strict=True):
        frames = [(path, int(line), name, None) for path, line, name in _FRAME.findall(text)][::-1]
        ours = [at for at, (path, _, name, _) in enumerate(frames) if _WORKER in path]
        calls = [at for at in ours if frames[at][2] in ("_call", "_guard")]
        users = [each for each in frames[calls[-1] + 1 if calls else 0 :] if _WORKER not in each[0]]
        is_first = kind != "Thread" if crashed else bool(calls)
        found += [(not is_first, traceback.StackSummary.from_list(users))] * bool(users)
    return [stack for _, stack in sorted(found, key=lambda pair: pair[0])]


def place(dump: str, *, crashed: bool) -> str:
    """Where the function was, to be added to the message on how it ended."""
    for stack in _threads(dump, crashed=crashed):
        frame = stack[-1]
        return f", in {frame.name} at {os.path.basename(frame.filename)}:{frame.lineno}"
    return ""


def as_traceback(dump: str, *, crashed: bool) -> str:
    texts = ["".join(stack.format()) for stack in _threads(dump, crashed=crashed)]
    heads = ["Stack", *["Another thread"] * len(texts)]
    return "".join(
        f"{head} (most recent call last):\n{text}" for head, text in zip(heads, texts, strict=False)
    )
