"""Runs the examples of the manual's pages, and shows where their output differs from the page's.

    python scripts/run_examples.py docs/tutorial/python.md

Each page runs in one bash, in an empty home directory, from top to bottom:

- A block with `title="NAME"` after its language is saved under that name.
- In a `console` block, each line that begins with `$ ` is run, and the lines below it are its
  stdout and stderr. A line of `...` stands for any lines. A command with none must succeed.
- `<!-- until: COMMAND -->` is repeated until it succeeds, as a reader is slower than this script.
- `<!-- setup: COMMAND -->` is run once, in place of a step that the page describes in words.

Other blocks are not run. What differs from run to run, such as times and pids, is not compared.
"""

import difflib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PAGE_TIMEOUT_S = 100
HOME_AS_SHOWN = "/home/you"
PARTS = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?\n(?P<body>.*?)^```$'
    r"|^<!-- (?:until: (?P<condition>[^\n]*)|setup: (?P<setup>[^\n]*)) -->$",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
VARYING = {
    r"(\d{4}-\d\d-\d\d )?\b\d+:\d\d(:\d\d)?(\.\d+)?\b": "<time>",
    r"\b[\d.]+ ?(m?s|[KMGT]iB)\b": "<measurement>",
    r"\b(pids?[ =]+)\d+": r"\1<pid>",
    r"(?m)^sexton  \S+": "sexton  <directory>",  # `top` shortens a long one
    r"\bnode\d\b": "<node>",
    r" +": " ",
}


class Step(NamedTuple):
    command: str
    output: str = ""


def steps_of(page):
    for part in PARTS.finditer(page):
        if condition := part["condition"]:
            yield Step(f"until {{ {condition}; }} >/dev/null 2>&1; do sleep 0.1; done")
        elif part["setup"]:
            yield Step(part["setup"])
        elif title := part["title"]:
            yield Step(
                f"mkdir -p {Path(title).parent} && printf %s {shlex.quote(part['body'])} >{title}"
            )
        elif part["language"] == "console":
            yield from (Step(*found) for found in COMMAND.findall(part["body"]))


def script_of(steps, results):
    """Each step sees the status of the one before it, so a page can show `echo $?`."""
    lines = ["last_status=0"]
    for number, step in enumerate(steps):
        lines += [
            "(exit $last_status)",
            f"{{ {step.command}\n}} >{results}/{number}.output 2>&1",
            f"last_status=$?; echo $last_status >{results}/{number}.status",
        ]
    return "\n".join([*lines, "wait"])


def run(steps):
    """Returns the output and the status of each step that began. One that hung has no status."""
    with tempfile.TemporaryDirectory() as directory:
        results, home = Path(directory).resolve(), Path(directory).resolve() / "home"
        home.mkdir()
        env = {
            "HOME": str(home),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "TMPDIR": tempfile.gettempdir(),
            "LC_ALL": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",  # as on a terminal
            "CUDA_VISIBLE_DEVICES": "",
        }
        settings = {"cwd": home, "env": env, "stdin": subprocess.DEVNULL}
        bash = ["timeout", str(PAGE_TIMEOUT_S), "bash", "-c", script_of(steps, results)]
        if subprocess.run(bash, **settings).returncode:
            subprocess.run(["sexton", "down", "--timeout", "0"], **settings)
        found = []
        while (output := results / f"{len(found)}.output").exists():
            status = output.with_suffix(".status")
            text = output.read_text("utf-8").replace(str(home), HOME_AS_SHOWN)
            found.append((text, int(status.read_text()) if status.exists() else None))
        return found


def steady(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text)
    return [line.strip() for line in text.splitlines()]


def matches(shown, printed):
    lines = [r"(.*\n)*" if line == "..." else re.escape(line) + "\n" for line in steady(shown)]
    return re.fullmatch("".join(lines), "".join(f"{line}\n" for line in steady(printed)))


def complaints(page):
    steps = list(steps_of(page))
    if not any(step.output for step in steps):
        yield "no example shows its output"
    results = run(steps)
    for step, (printed, status) in zip(steps, results, strict=False):
        if not matches(step.output, printed):
            lines = difflib.ndiff(step.output.splitlines(), printed.splitlines())
            yield "\n".join([f"$ {step.command}", *(each for each in lines if each[0] != "?")])
        elif status != 0 and (status is None or not step.output):
            yield f"$ {step.command}\n" + (f"exit status {status}" if status else "did not end")
    if len(results) < len(steps):
        yield f"$ {steps[len(results)].command}\nwas never reached"


if __name__ == "__main__":
    failed = False
    for name in sys.argv[1:]:
        for complaint in complaints(Path(name).read_text("utf-8")):
            print(f"{name}: {complaint}\n")
            failed = True
    sys.exit(failed)
