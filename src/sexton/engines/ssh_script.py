"""What an ssh host runs: the user's login shell with the set-up lines, and then the node's command.

sshd hands its command to whichever shell the user has. So that command only starts /bin/sh, which
reads the real script from stdin. The login shell gets neither stdin nor stdout, which its start-up
files might use. The last step takes them up again through named pipes, as csh closes all other
descriptors.
"""

import inspect
import os
import re
import shlex

from sexton.contain.spawn import COPY_MANIFEST
from sexton.engines import installer, scripts
from sexton.engines.ssh_connection import WANTS_SCRIPT
from sexton.model.pilots import PilotSpec
from sexton.model.set_up import INHERITED

# No backslash, `!` or newline, which shells treat differently between single quotes.
REMOTE_COMMAND = (
    f"exec /bin/sh -c 'echo; echo {WANTS_SCRIPT.decode().strip()}; "
    """IFS= read -r sexton && eval "$(printf %b "$sexton")"'"""
)

# Until the last step, a watcher takes the end of stdin for a kill. Login files get 4 s to finish,
# as some hold a lock, like pyenv's, that would block every later login. The process group goes
# with this shell, and so does what the lines left in the background.
_BEGIN = """exec 9<&0 8>&1 </dev/null >&2
remove() { [ -p "$dir/out" ] && : 6<>"$dir/in" 7<>"$dir/out"; command -p rm -rf "$dir"; }
leave() { trap '' TERM; kill -TERM -$$ 2>/dev/null; exit "$1"; }
no_room() {
    echo "sexton: $(uname -n) has no room for temporary files; make some in ${TMPDIR:-/tmp}"
    remove; leave 2
}
dir=$(command -p mktemp -d 2>/dev/null || command -p mktemp -d /tmp/tmp.XXXXXXXXXX) &&
    command -p mkfifo "$dir/in" "$dir/out" "$dir/watching" || no_room
watch() {
    read -r word; tenths=40
    while [ ! -e "$dir/before" ] && [ $((tenths -= 1)) -ge 0 ]; do command -p sleep 0.1; done
    remove; kill -KILL -$$ || kill -KILL $$
}
(exec 7<>"$dir/watching"; watch <&9 >/dev/null 2>&1 8>&- & echo $! >"$dir/watcher") || no_room
( (command -p cat >"$dir/in") <&9 >/dev/null 2>&1 8>&- & )
(command -p cat <"$dir/out") >&8 2>/dev/null 9<&- &
output=$!
exec 9<&- 8>&-
export SEXTON_LOGIN="$dir" SEXTON_LOGIN_PATH="$PATH"
"""
# A start-up file may end the shell, as with `exec zsh`. The directory is gone if the last step ran.
_RUN = """run() {
    case ${SHELL##*/} in
        (*csh) "$SHELL" "$dir/csh" $1;;
        (fish) "$SHELL" $1 "$dir/fish";;
        (bash|zsh|*ksh|ksh93|dash|ash) "$SHELL" $1 "$dir/sh";;
        (*) /bin/sh $1 "$dir/sh";;
    esac
}
run -l; status=$?
if [ -d "$dir" ] && [ ! -e "$dir/before" ]; then
    echo "sexton: the login files of $SHELL on $(uname -n) ended it; going on without them"
    run; status=$?
fi
if [ -d "$dir" ]; then
    %s
    blame; remove; status=2
elif [ $status -gt 128 ]; then
    exit 255  # the guard was killed, so the agent may still be sweeping
else
    wait $output
fi
leave $status
"""
# For each family of shells: what completes its login, and how it runs a line. Debian's /etc/profile
# replaces PATH. Not every profile reads .bashrc. tcsh takes -l only with no script.
_SHELLS = {
    "sh": (
        'case :$PATH: in *:"$SEXTON_LOGIN_PATH":*) ;; *) PATH=$PATH:$SEXTON_LOGIN_PATH;; esac\n'
        '[ "${BASH_VERSION-}" ] && [ -r ~/.bashrc ] &&\n'
        "    ! command -p grep -qs bashrc ~/.bash_profile ~/.profile && . ~/.bashrc\n",
        '. "$SEXTON_LOGIN/{}" || exit 2\n',
    ),
    "csh": (
        "if ($#argv && -r /etc/csh.login) source /etc/csh.login\n"
        "if ($#argv && -r ~/.login) source ~/.login\n",
        'source "$SEXTON_LOGIN/{}"\nif ($status) exit 2\n',
    ),
    "fish": ("", 'source "$SEXTON_LOGIN/{}"; or exit 2\n'),
}
# A killed process that has yet to die can still finish a read, and take the ticket's first byte. So
# this waits until the watcher has closed its pipe.
_TAKE_OVER = f"""{{ kill -KILL "$(command -p cat "$SEXTON_LOGIN/watcher")"; command -p cat; }} \\
    <"$SEXTON_LOGIN/watching"
exec <"$SEXTON_LOGIN/in" >"$SEXTON_LOGIN/out"
command -p rm -r "$SEXTON_LOGIN"
unset SEXTON_LOGIN SEXTON_LOGIN_PATH
export {INHERITED}=
"""
_NEED_PYTHON = """command -v {python} >/dev/null || {{
    printf 'sexton: %s has no %s; %s\\n' "$(uname -n)" {python} {advice} >&2; exit 2
}}
"""
_FIND_PYTHON = """sexton_found=
for sexton_python in {candidates} ""; do
    [ "$sexton_python" ] || {{
        printf 'sexton: %s has no Python {version}%s; %s\\n' "$(uname -n)" "$sexton_found" \\
            "install one, and name it with the option python or load it in a set-up line" >&2
        exit 2
    }}
    sexton_is=$("$sexton_python" -Ec 'import sys; print("%d.%d" % sys.version_info[:2])' \\
        </dev/null 2>/dev/null | command -p tail -n 1)
    [ "$sexton_is" = {version} ] && break
    [ "$sexton_is" ] && sexton_found=${{sexton_found:-" ($sexton_python is Python $sexton_is)"}}
done
"""


def _python(request: PilotSpec) -> str:
    """As a word for the shell. `~/` is the home on the host."""
    path = os.fsdecode(request.command[0])
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def _start_guard(request: PilotSpec, rank: int) -> str:
    python = _python(request)
    arguments = shlex.join([*map(os.fsdecode, request.command[1:]), str(rank), "-"])
    advice = "name its Python with the option python"
    advice += ", or have sexton copied there with the option install" * request.own_python
    text = _NEED_PYTHON.format(python=python, advice=shlex.quote(advice))
    return f"{text}echo; echo {installer.WANTS_TICKET.decode()}exec {python} {arguments}\n"


def _start_installer(request: PilotSpec, rank: int, copy: str) -> str:
    candidates = f"python{request.python} python3 python " * request.own_python + _python(request)
    text = _FIND_PYTHON.format(candidates=candidates, version=request.python)
    arguments = inspect.getsource(installer), copy, COPY_MANIFEST, installer.platform(), str(rank)
    return f'{text}exec "$sexton_python" -P -c {shlex.join(arguments)}\n'


def _files(request: PilotSpec, last_step: str) -> dict[str, str]:
    lines = scripts.lines_of(request)
    files = {f"line{at}": f"{line}\n" for at, line in enumerate(lines)}
    for family, (log_in, run) in _SHELLS.items():
        files[family] = f"""{log_in}/bin/sh -c 'command -p env' >"$SEXTON_LOGIN/before"\n"""
        for at in range(len(lines)):
            files[family] += f'echo >"$SEXTON_LOGIN/began{at}"\n' + run.format(f"line{at}")
        files[family] += 'exec /bin/sh "$SEXTON_LOGIN/last"\n'
    notes = 'sexton_before=$(command -p cat "$SEXTON_LOGIN/before")\n'
    notes += scripts.note_changes(request)
    return files | {"last": notes * bool(lines) + _TAKE_OVER + last_step}


def for_host(request: PilotSpec, rank: int, copy: str | None) -> bytes:
    """As one line, for `REMOTE_COMMAND`. `copy` names the copy of sexton to install."""
    last_step = _start_installer(request, rank, copy) if copy else _start_guard(request, rank)
    text = _BEGIN
    for name, content in _files(request, last_step).items():
        text += f'printf %s {shlex.quote(content)} >"$dir/{name}" || no_room\n'
    blame = 'blame() { echo "sexton: the start-up files of $SHELL on $(uname -n) end it"; }\n'
    for at, line in enumerate(scripts.lines_of(request)):
        blame += f'[ -e "$dir/began{at}" ] && blame() {{ {scripts.complaint_about(line)}; }}\n'
    escaped = re.sub(
        rb"[^ -\[\]-~]", lambda byte: b"\\0%03o" % ord(byte[0]), os.fsencode(text + _RUN % blame)
    )
    return escaped + b"\n"
