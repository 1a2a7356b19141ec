"""The shell text that starts a node's command, after the user's set-up lines.

Jobs get their submitter's environment. So the text also notes what the lines changed, in the
variables of `model/set_up.py`, or else `module load` would do nothing for jobs.
"""

import os
import re
import shlex

from sexton.model import set_up as notes
from sexton.model.pilots import PilotSpec

# `module` is a function, which not every scheduler or shell passes on.
_DEFINE_MODULE = """for sexton_file in "${MODULESHOME-}/init/sh" /etc/profile.d/*lmod.sh \\
    /etc/profile.d/modules.sh; do
    command -v module >/dev/null || { [ -r "$sexton_file" ] && . "$sexton_file" </dev/null; } || :
done
"""
# To load a module that is loaded already changes nothing. So what it does is measured against a
# subshell that has unloaded it.
_UNLOAD = """for name in {modules}; do case :${{LOADEDMODULES-}}: in
    (*:"$name":*|*:"$name"/*) module unload "$name";;
esac; done </dev/null >/dev/null 2>&1; """
# The function prints the lines of one output of `env` that the other lacks. It prints a later line
# of a value as its variable's name.
_COMPARE = f"""sexton_only_in() {{
    printf '%s\\n' "$1" | {{ name=; while IFS= read -r line; do
        case ${{line%%=*}} in ("$line"|""|*[!A-Za-z0-9_%]*) entry=$name;;
            (*) name=${{line%%=*}} entry=$line;; esac
        case "\n$2\n" in (*"\n$line\n"*) ;; (*) printf '%s\\n' "$entry";; esac
    done; }}
}}
sexton_after=$(command -p env)
export {notes.CHANGED}="$(sexton_only_in "$sexton_after" "$sexton_before" |
    while IFS= read -r line; do printf '%s ' "${{line%%=*}}"; done)"
sexton_gone="$(sexton_only_in "$sexton_before" "$sexton_after")\n"
while [ "$sexton_gone" ]; do
    sexton_line=${{sexton_gone%%"\n"*}} sexton_gone=${{sexton_gone#*"\n"}}
    case ${{sexton_line%%=*}} in ("$sexton_line"|*%*) ;; (*) export "{notes.WAS}$sexton_line";; esac
done
unset sexton_after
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


def lines_of(request: PilotSpec) -> list[str]:
    return list(filter(str.strip, map(os.fsdecode, request.setup)))


def complaint_about(line: str) -> str:
    """A command that prints it."""
    return f"printf '%s\\n' {shlex.quote(f'the set-up line failed: {line}')} >&2"


def note_changes(request: PilotSpec) -> str:
    """For after the lines. `sexton_before` must hold what `env` printed before them."""
    return f"{_COMPARE}export {notes.LINES}={notes.pack(request.setup)}\n"


def _run_lines(request: PilotSpec) -> str:
    """The lines get no stdin, where the ticket may wait. One that fails ends the script."""
    if not (lines := lines_of(request)):
        return ""
    modules = list(map(os.fsdecode, notes.loaded_by(b"\n".join(request.setup))))
    unload = _UNLOAD.format(modules=shlex.join(reversed(modules))) if modules else ""
    text = _DEFINE_MODULE * any(re.search(r"(^|[\s;&|])(module|ml)\s", line) for line in lines)
    text += f"sexton_before=$({unload}command -p env)\n"
    for line in lines:
        text += f"{{ :\n{line}\n}} </dev/null || {{ {complaint_about(line)}; exit 2; }}\n"
    return text + note_changes(request)


def note_inherited(request: PilotSpec) -> str:
    """For a script that the engine starts with `request.env`, to tell what the node adds to it."""
    return f"export {notes.INHERITED}={notes.checksums(request.env)}\n"


def set_up(request: PilotSpec) -> str:
    """For such a script. It is needed even if there are no lines."""
    return note_inherited(request) + _run_lines(request)


def with_ticket_on_stdin(request: PilotSpec, rank: int) -> str:
    """If it gets `request.env` other than from a launcher, run `note_inherited` before it."""
    command = shlex.join([*map(os.fsdecode, request.command), str(rank), "-"])
    lines = _run_lines(request)
    inherited = f'export {notes.INHERITED}="${{{notes.INHERITED}-}}"\n'
    if libraries := os.fsdecode(request.env.get(b"LD_LIBRARY_PATH", b"")):
        # Grid Engine withholds it, though it passes on the modules that set it as loaded.
        inherited += (
            f'[ "${notes.INHERITED}" ] && [ -z "${{LD_LIBRARY_PATH-}}" ] && '
            f"export LD_LIBRARY_PATH={shlex.quote(libraries)}\n"
        )
    return f"{inherited}{lines and _WATCH + lines + _HAND_OVER}exec {command}"
