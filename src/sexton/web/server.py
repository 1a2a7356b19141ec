"""Serves the live page on loopback."""

import os
import re
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from sexton.client.transports.endpoint import Endpoint
from sexton.model.units import printable
from sexton.store.state_dir import NoService, StateError
from sexton.web.auth import TokenGuard
from sexton.web.metrics import Metrics
from sexton.web.routes import routes
from sexton.web.source import PageSource

_STATIC = os.path.join(os.path.dirname(__file__), "static")


def _application(source: PageSource, token: str) -> ASGIApp:
    def route(line: str, answer: Callable[[Request], object]) -> Route:
        def endpoint(request: Request) -> Response:
            try:
                status, value = 200, answer(request)
            except StateError as error:
                why = printable(str(error))
                status, value = 503 if isinstance(error, NoService) else 400, {"error": why}
            if isinstance(value, Response):
                return value
            return Response(msgspec.json.encode(value), status, media_type="application/json")

        method, path = line.split()
        return Route(path, endpoint, methods=[method])

    registry = CollectorRegistry()
    registry.register(Metrics(source))

    def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    served = [
        Route("/", lambda request: FileResponse(f"{_STATIC}/index.html")),
        Route("/metrics", metrics),
        Mount("/static", StaticFiles(directory=_STATIC)),
        *(route(line, answer) for line, answer in routes(source).items()),
    ]
    return TokenGuard(Starlette(routes=served), token)


def serve(endpoint: Endpoint, port: int, announce: Callable[[str], None]) -> None:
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
        source = PageSource(endpoint)
        with suppress(StateError):
            source.timeline()  # so that the first page need not wait for it
        config = uvicorn.Config(
            _application(source, token),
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
