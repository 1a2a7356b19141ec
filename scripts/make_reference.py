"""Writes the manual's reference pages that are made from docstrings and from --help.

They go to docs/reference, or to the directory that is given as an argument.
"""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import click

import sexton
from sexton.cli import main

REFERENCE = Path(__file__).resolve().parent.parent / "docs" / "reference"
NOTICE = "<!-- scripts/make_reference.py writes this page from {}. Edit those. -->"
API_INTRO = """\
Everything here is imported from `sexton`. [Functions and futures](python.md) describes how pools
and jobs behave, and [job options](options.md) has the details of each option."""
COMMANDS_INTRO = """\
This page has the texts of `sexton COMMAND --help`. See also [inputs and placeholders](inputs.md),
[job options](options.md), and the rules for [`sexton run`](run.md) and for
[the service](service.md). `python -m sexton` is the same program, and `sexton --version` prints
its version."""
FIRST = ["Pool", "connect", "Job", "Actor", "Stream", "Pilot", "current_pool", "report", "JobError"]
# These are documented as part of `concurrent.futures.Future`.
AS_IN_FUTURE = {"exception", "add_done_callback"}
WIDTH = 88


def signature(name, function):
    """Without annotations, which name private types."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}"
    if len(line) > WIDTH:
        rest = textwrap.wrap(line[len(name) + 1 : -1], WIDTH - 4)
        line = "\n    ".join([f"{name}(", *rest]) + "\n)"
    return f"```python\n{line}\n```"


def prose(name, thing):
    """A docstring as Markdown. Lines such as `cpus, memory: text` become a list."""
    if not thing.__doc__:
        raise SystemExit(f"sexton.{name} is public, but has no docstring")

    def item(found):
        return "- " + ", ".join(f"`{word}`" for word in found[1].split(", ")) + ": "

    return re.sub(r"(?m)^([a-z_]+(?:, [a-z_]+)*): ", item, inspect.cleandoc(thing.__doc__))


def describe(name, thing, heading="##"):
    yield f"{heading} `{name}`"
    if inspect.isfunction(thing) or thing is sexton.Pool:
        yield signature(name, thing)
    yield prose(name, thing)
    if not inspect.isclass(thing):
        return
    if issubclass(thing, BaseException):
        bases = " and ".join(f"`{base.__name__}`" for base in thing.__bases__)
        yield f"It derives from {bases}."
        return
    ours = [base for base in reversed(thing.__mro__) if base.__module__.startswith("sexton")]
    members = {member: value for base in ours for member, value in vars(base).items()}
    for member, value in members.items():
        if not member.startswith("_") and member not in AS_IN_FUTURE:
            yield from describe(f"{name}.{member}", value, "###")


def api_page():
    yield from ["# Python API", NOTICE.format("the docstrings"), API_INTRO]
    for name in [*FIRST, *(name for name in sexton.__all__ if name not in FIRST)]:
        yield from describe(name, getattr(sexton, name))


def cell(text):
    text = re.sub(r" +\[default: (.*)\]", r" Default: \1.", text)
    return re.sub(r"(?<![\w`])(--?[a-z][a-z-]*|\{\w*\}|SEXTON_\w+)", r"`\1`", text)


def help_text(text):
    """Click marks a paragraph that it must not wrap with a backspace. Those hold examples."""
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        if paragraph.startswith("\b"):
            examples = "\n".join(paragraph.splitlines()[2:])
            yield f"```sh\n{textwrap.dedent(examples)}\n```"
        else:
            code = r"(?<!\S)(\{[^ ]*\}|:::+\+?|--?[a-z][a-z-]*(?: \d+)?)"
            yield re.sub(code, r"`\1`", paragraph)


def commands_of(group, path):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands_of(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def describe_command(path, command):
    usage = " ".join([path, *command.collect_usage_pieces(click.Context(command))])
    yield from [f"## `{path}`", f"```text\n{usage}\n```", *help_text(command.help)]
    rows = ["| Flag | Meaning |", "|---|---|"]
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            flag = " ".join([", ".join(sorted(option.opts, key=len)), option.metavar or ""])
            notes = " It is required." * option.required + " It may be repeated." * option.multiple
            rows.append(f"| `{flag.strip()}` | {cell(option.help)}{notes} |")
    yield "\n".join(rows)


def commands_page():
    (group,) = [each for each in vars(main).values() if isinstance(each, click.Group)]
    yield from ["# Commands", NOTICE.format("the --help texts"), COMMANDS_INTRO]
    for path, command in commands_of(group, "sexton"):
        yield from describe_command(path, command)


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else REFERENCE
    for name, parts in [("api.md", api_page()), ("commands.md", commands_page())]:
        (directory / name).write_text("\n\n".join(parts) + "\n", "utf-8")
