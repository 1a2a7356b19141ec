"""Lists, a fact a line, what users and stored files know sexton by.

`released/*.txt` are these lists as sexton 0.1.0 gave them. Run this file with a new release to
add its facts to them: `python tests/compat/surface.py`.
"""

import importlib
import inspect
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

import sexton

RELEASED = Path(__file__).with_name("released")

# Named by stored pickles, by stored command lines, by running processes, and by engine plug-ins.
PINNED = """
    wire.values:main_globals worker.chunk:run worker.shared:load worker.current:report
    client.pool:connect client.nested:current_pool joblib:_Backend
    client.errors:CommandCrashed client.errors:PicklingFailed client.errors:NoSuchJob
    client.errors:RemoteTraceback
    cli.main:main mains.pilot:main mains.agent:local mains.agent:pilot mains.controller:main
    mains.engines:main contain.forkserver:serve worker.main:serve_forks
    engines:Engine engines:EngineError engines:Allocation engines:Sighting engines:load
    engines:names engines.tended:Tended engines.tended:tend engines.local:Local
    engines.scripts:set_up engines.scripts:with_ticket_on_stdin
"""
# Only the order of their parameters matters, as nothing calls them with keywords.
POSITIONAL = ("wire.", "worker.chunk", "worker.shared", "mains.", "contain.", "worker.main")


def _parameters(label, function, named=True):
    """A new parameter adds a line. One that is required changes the line that lists those."""
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        name = each.name if named and each.kind != each.POSITIONAL_ONLY else f"argument {place}"
        if each.kind == each.VAR_POSITIONAL:
            yield f"{label} takes any arguments"
        elif each.kind == each.VAR_KEYWORD:
            yield f"{label} takes any keywords"
        elif each.name != "self":
            yield f"{label} takes {name}"
            if named and each.kind == each.POSITIONAL_OR_KEYWORD:
                yield f"{label} takes {name} in place {place}"
            if each.default is each.empty:
                required.append(name)
            else:
                yield f"{label} has {name}={each.default!r}"
    yield f"{label} requires: {', '.join(required) or 'nothing'}"


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("sexton")


def _members(label, cls):
    for base in cls.__mro__[1:-1]:
        if base.__name__ in ("Executor", "Future") or issubclass(base, BaseException):
            yield f"{label} is a {base.__name__}"
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") and name not in ("__await__", "__enter__", "_repr_html_"):
            continue
        if inspect.isfunction(member):
            yield f"{label}.{name}"
            if _is_ours(member):
                yield from _parameters(f"{label}.{name}", member)
        elif isinstance(member, property):
            yield f"{label}.{name}"


def _fields(label, struct):
    """In order, as they are stored as arrays."""
    import msgspec

    for place, field in enumerate(msgspec.structs.fields(struct)):
        yield f"{label}.{field.name} is field {place}"
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            yield from _fields(f"{label}.{field.name}", field.type)


def python():
    from sexton import engines
    from sexton.client import options, pilot_options

    for name in sexton.__all__:
        thing, label = getattr(sexton, name), f"sexton.{name}"
        yield f"{label} is pickled as {thing.__module__}.{thing.__qualname__}"
        if inspect.isclass(thing):
            yield from _members(label, thing)
        if not inspect.isclass(thing) or name in ("Pool", "CommandFailed"):
            yield from _parameters(label, thing)
    yield from (f"Pool.options takes {name}" for name in options.JobKeywords.__annotations__)
    of_pilots = pilot_options.PilotKeywords.__annotations__
    yield from (f"Pool.add_pilot takes {name}" for name in of_pilots)

    for path in PINNED.split():
        module, _, name = path.partition(":")
        thing = getattr(importlib.import_module(f"sexton.{module}"), name)
        yield (label := f"sexton.{module}.{name}")
        if inspect.isfunction(thing):
            yield from _parameters(label, thing, named=not module.startswith(POSITIONAL))
        elif hasattr(thing, "__struct_fields__"):
            yield from _fields(label, thing)
        elif name != "_Backend":  # its methods are joblib's to name
            yield from _members(label, thing)
    yield from (f"{name} is an engine" for name in engines.names())


def _flags(label, command, context):
    yield label
    required = []
    for each in command.params:
        if isinstance(each, click.Option):
            form = "alone" if each.is_flag else "with a value"
            for flag in each.opts:
                yield f"{label} {flag} {form}"
                if each.multiple:
                    yield f"{label} {flag} repeated"
            required += each.opts[:1] * each.required
    yield f"{label} requires: {', '.join(required) or 'no flag'}"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _flags(f"{label} {name}", command.get_command(context, name), context)


def commands():
    from importlib.metadata import entry_points

    from sexton.cli.main import _sexton

    for entry in entry_points(group="console_scripts", name="sexton"):
        yield f"the script sexton is {entry.value}"
    yield from _flags("sexton", _sexton, click.Context(_sexton))


def _keys(label, value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(f"{label}[]", each)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{label}.{key}"
            yield from _keys(f"{label}.{key}", each)


def output(state):
    """The fields of JSON and of stored records, jobs' variables, and metrics. Starts a service."""
    from sexton.store.state_dir import StateDirectory
    from sexton.web.metrics import Metrics
    from sexton.web.source import PageSource

    def run(line):
        words = [sys.executable, "-m", "sexton", *shlex.split(line)]
        env = os.environ | {"SEXTON_STATE": str(state)}
        done = subprocess.run(words, env=env, stdout=subprocess.PIPE, text=True, timeout=60)
        assert done.returncode in (0, 1), line
        return done.stdout

    def ask(name, rest=""):
        return list(_keys(f"{name}: ", json.loads(run(f"{name} --json {rest}"))))

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    try:
        yield from ask("up", "-j2 --name here --gpus 0 --listen 127.0.0.1:0 --housekeeping true")
        with sexton.connect(state) as pool:
            here = pool.options(node="here")
            lines = here.command("env").result().stdout.decode().splitlines()
            names = [line.partition("=")[0] for line in lines if line.startswith("SEXTON_")]
            internal = ("SEXTON_MARK_", "SEXTON_THREAD_VARIABLES")
            yield from (f"a job has {name}" for name in names if not name.startswith(internal))
            here.options(retries=1).command("exit 3").wait()
            here.submit(int, "x").wait()
            running = here.command("exec sleep 600")
            until(lambda: running.state == "running")
            yield from ask("pilot add", "local --cpus 1")
            until(lambda: pool.pilots()[0].state == "running")
            for name in ("status", "list", "nodes", "workers", "top", "audit", "pilot list"):
                yield from ask(name)
            for name, rest in [("show", "3"), ("logs", "1"), ("wait", "1"), ("retry", "3")]:
                yield from ask(name, rest)
            for name in ("lock", "service.json", "keys.json", "access.json", "pilots/1/ticket"):
                yield from _keys(f"the file {name}: ", json.loads((state / name).read_text()))
            for family in Metrics(PageSource(StateDirectory(state))).collect():
                for sample in family.samples:
                    yield f"metric {sample.name} by {', '.join(sample.labels) or 'nothing'}"
            yield from ask("cancel", "4")
            yield from ask("pilot cancel", "1")
            yield from ask("drain", "here")
            yield from ask("undrain", "here")
            for event in map(json.loads, run("events --json").splitlines()):
                if event["type"] not in ("away", "return"):  # timing decides whether they happen
                    yield from _keys(f"event {event['type']}: ", event)
            yield from ask("forget", "1")
        yield from ask("down")
    finally:
        subprocess.run(
            [sys.executable, "-m", "sexton", "down", "--state", state], stderr=subprocess.DEVNULL
        )


def released(name):
    return set((RELEASED / f"{name}.txt").read_text().splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        lists = {"python": python(), "commands": commands(), "output": output(Path(directory))}
        for name, facts in lists.items():
            (path := RELEASED / f"{name}.txt").touch()
            path.write_text("".join(f"{fact}\n" for fact in sorted(released(name) | set(facts))))
