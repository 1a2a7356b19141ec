"""The first steps of a private pool: its fork server starts while the rest is imported."""

import os
import sys
from contextlib import suppress

from sexton.agent.server_specs import ServerSpecs
from sexton.contain.startup import start_clean


def _import_msgspec_alone() -> None:
    """It takes `typing_extensions` if that is installed, which brings `inspect`, `ast` and `dis`.

    Our records need only `typing`. None in `sys.modules` makes an import fail.
    """
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    import msgspec  # noqa: F401

    del sys.modules["typing_extensions"]


def private(
    connection: int,
    lock: int,
    directory: str,
    settings: bytes,
    likely: list[str] | str | None,
    containment: str,
) -> None:
    """What is `likely` to be run: "commands", or functions of a client with these flags."""
    start_clean([connection, lock])
    specs, server = ServerSpecs(directory, directory, containment), None
    with suppress(OSError):  # the first job tries again
        if isinstance(likely, list):
            env = {b"PYTHON_CPU_COUNT": b"1", **os.environb}  # as a job with one CPU will have it
            server = specs.start(specs.for_workers(sys.executable, likely, [], env))
        elif likely:
            server = specs.start(specs.for_commands())
    _import_msgspec_alone()
    from sexton.mains.private import main

    main(connection, directory, settings, server)
