"""Serves the live page on loopback."""

import os
import re
import secrets
import socket
from collections.abc import Callable
from urllib.parse import quote

import uvicorn

from sexton.store.state_dir import StateDirectory
from sexton.web import app
from sexton.web.source import PageSource


def serve(directory: StateDirectory, port: int, announce: Callable[[str], None]) -> None:
    """Until a signal ends it. `announce` gets the address, once that can be connected to."""
    token = os.environ.get("SEXTON_WEB_TOKEN") or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise ValueError("SEXTON_WEB_TOKEN must be 16 or more ASCII characters, with no spaces")
    # With the protocol named, asyncio turns off Nagle's delay on each connection.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", port))
        except OSError as error:
            why = f"cannot listen on port {port}: {error.strerror}; choose another with --port"
            raise ValueError(why) from None
        listener.listen()
        source = PageSource(directory)
        source.warm()
        config = uvicorn.Config(
            app.make(source, token),
            log_level="error",  # a log of requests would have the token
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={quote(token, safe='')}")
        uvicorn.Server(config).run([listener])
