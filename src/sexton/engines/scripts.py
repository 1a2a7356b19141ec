"""The shell text that starts a node's command, after the user's set-up lines."""

import os
import shlex

from sexton.model.pilots import PilotSpec

# Jobs get their client's environment. The agent adds the variables that are named here, or else
# `module load` would do nothing for them.
_BEFORE = 'sexton_before="\n$(env)\n"\n'
_AFTER = """export SEXTON_SET_UP="$(env | while IFS= read -r line; do
    case $sexton_before in (*"\n$line\n"*) ;; (*) printf '%s ' "${line%%=*}";; esac
done)"
"""
# No guard listens while the lines run. So a watcher does, and at any input, or at the end of stdin,
# kills the process group that this shell leads, or the one in $1. It is no child of this shell, as
# a line may `wait`.
_WATCH = """IFS= read -r sexton_ticket || exit 2
{ sexton_watcher=$( (read -r word; kill -KILL "-${1:-$$}") <&9 >/dev/null 2>&1 & echo $!); } 9<&0
trap 'kill -KILL "$sexton_watcher"' EXIT
"""
# The ticket had to be read to get at the input behind it. A new stdin has it in front again.
_HAND_OVER = """kill -KILL "$sexton_watcher"; trap - EXIT
sexton_pipe=$(command -p mktemp -d 2>/dev/null || command -p mktemp -d /tmp/tmp.XXXXXXXXXX) &&
    command -p mkfifo "$sexton_pipe/in" || exit 2
{ { printf '%s\\n' "$sexton_ticket"; command -p cat; } <&9 >"$sexton_pipe/in" 2>&- & } 9<&0
exec <"$sexton_pipe/in"
command -p rm -r "$sexton_pipe"
"""


def set_up(request: PilotSpec) -> str:
    """The lines get no stdin, where the ticket may wait. One that fails ends the script."""
    text = ""
    for line in filter(str.strip, map(os.fsdecode, request.setup)):
        complaint = shlex.quote(f"the set-up line failed: {line}")
        text += f"{{ :\n{line}\n}} </dev/null || {{ printf '%s\\n' {complaint} >&2; exit 2; }}\n"
    return text and _BEFORE + text + _AFTER


def with_ticket_on_stdin(request: PilotSpec, rank: int) -> str:
    command = shlex.join([*map(os.fsdecode, request.command), str(rank), "-"])
    lines = set_up(request)
    return f"{lines and _WATCH + lines + _HAND_OVER}exec {command}"
