"""The shell text that starts a node's command, after the user's set-up lines."""

import os
import shlex

from sexton.model.pilots import Request

# Jobs get their client's environment. The agent adds the variables that are named here, or else
# `module load` would do nothing for them.
_BEFORE = 'sexton_before="\n$(env)\n"\n'
_AFTER = """export SEXTON_SET_UP="$(env | while IFS= read -r line; do
    case $sexton_before in (*"\n$line\n"*) ;; (*) printf '%s ' "${line%%=*}";; esac
done)"
"""


def set_up(request: Request) -> str:
    """The lines get no stdin, where the ticket may wait. One that fails ends the script."""
    text = ""
    for line in filter(str.strip, map(os.fsdecode, request.setup)):
        complaint = shlex.quote(f"the set-up line failed: {line}")
        text += f"{{ :\n{line}\n}} </dev/null || {{ printf '%s\\n' {complaint} >&2; exit 2; }}\n"
    return text and _BEFORE + text + _AFTER


def with_ticket_on_stdin(request: Request, rank: int) -> str:
    command = shlex.join([*map(os.fsdecode, request.command), str(rank), "-"])
    return f"{set_up(request)}exec {command}"
