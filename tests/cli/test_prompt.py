"""Help, completion, colour, and what a notebook shows."""

import os
import re
import shlex
import signal
from html.parser import HTMLParser
from itertools import takewhile

import click
import pytest
from support import cli, procs, tmux

import sexton
from sexton.cli import main
from sexton.cli.output import progress

MARKUP = "<img src=x onerror=alert(1)>&amp;"


def commands(command=main._sexton, path=("sexton",)):
    context = click.Context(command, info_name=path[-1])
    yield path, command, context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


def test_every_command_has_an_example_that_it_accepts():
    found = list(commands())
    assert {("sexton", "top"), ("sexton", "pilot", "add")} <= {path for path, _, _ in found}
    for path, command, context in found:
        text = command.get_help(context)
        examples = re.findall(rf"\b{' '.join(path)}\b(.*)", text.partition("Example")[2])
        assert examples, f"{path} has no example"
        for example in examples if not isinstance(command, click.Group) else ():
            words = shlex.shlex(example, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            own = takewhile(lambda word: word not in ("|", "&", "&&", "<", ">", ")"), words)
            command.make_context(path[-1], list(own))


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        (tmux.BASH, 'eval "$(_SEXTON_COMPLETE=bash_source sexton)"'),
        ("zsh -f", 'autoload compinit; compinit -uD; eval "$(_SEXTON_COMPLETE=zsh_source sexton)"'),
        ("fish -N -P", "_SEXTON_COMPLETE=fish_source sexton | source"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_a_shell_completes_commands_flags_engines_and_files(shell, setup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").touch()
    with tmux.terminal(shell) as terminal:
        terminal.tmux("resize-window", "-x", 200)
        terminal.enter(f"{setup}; printf 'set%s\\n' up")
        terminal.expect("setup")
        for typed, completed in [
            ("pil\ta\tsl\t", "pilot add slurm"),
            ("run --tab\tro\t--pilot ss\t", "run --table rows.csv --pilot ssh"),
        ]:
            terminal.type(f"sexton {typed}")
            terminal.expect(f"sexton {completed}")
            terminal.keys("C-u")


def test_states_are_completed_after_a_comma():
    asked = {"_SEXTON_COMPLETE": "bash_complete", "COMP_WORDS": "sexton list --only done,f"}
    done = cli.sexton("", env=os.environ | asked | {"COMP_CWORD": "3"})
    assert done.stdout.split() == [b"plain,done,failed"]


def test_the_bar_has_no_colour_if_refused_and_stays_out_of_pipes(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in progress.render(5, 1, 10, 2.0, 80)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in (line := progress.render(5, 1, 10, 2.0, 80)) and "1 failed" in line
    monkeypatch.delenv("NO_COLOR")
    done = cli.sexton("run -- sh -c 'exit {}' ::: 0 1", env=os.environ | {"FORCE_COLOR": "1"})
    assert done.stderr and not re.search(rb"[\x1b\r]", done.stdout + done.stderr)


def as_shown(thing):
    """The text that a browser makes of it."""
    parser, texts, tags = HTMLParser(), [], []
    parser.handle_data, parser.handle_starttag = texts.append, lambda tag, _: tags.append(tag)
    parser.feed(thing._repr_html_())
    assert "img" not in tags
    return "".join(texts)


def test_a_notebook_shows_pools_and_jobs_as_text(pool):
    failed = pool.options(name=MARKUP).submit(int, MARKUP)
    failed.wait()
    running = pool.options(name=MARKUP, cpus=2).command("sleep 600")
    queued = pool.command("true")
    procs.until(lambda: running.state == "running" and queued.id)
    assert as_shown(failed).count(MARKUP) == 2
    assert "failed (exception)ValueError" in as_shown(failed)
    for text in (MARKUP, "2 of 2 CPUs", "1 queued, 1 running, 1 failed", "held by job 2"):
        assert text in as_shown(pool)
    pool.close(timeout=0)
    assert "shut down" in as_shown(pool)
    assert "cancelled" in as_shown(running)


def test_a_frozen_controller_does_not_hang_the_notebook(service):
    pid = service.up()
    with sexton.connect() as pool:
        os.kill(pid, signal.SIGSTOP)
        try:
            assert "does not answer" in as_shown(pool)
        finally:
            os.kill(pid, signal.SIGCONT)
