"""Serves the live page on loopback. A route is a request or two to the controller, in a thread."""

import os
import re
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any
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

from sexton.client.blocking import list_jobs
from sexton.client.transports.endpoint import Endpoint
from sexton.model.jobs import Id, OutputStream, State
from sexton.model.pilots import PilotStopMode
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode
from sexton.store.state_dir import NoService, StateError
from sexton.web.auth import TokenGuard
from sexton.web.metrics import Metrics
from sexton.web.source import PageSource

_STATIC = os.path.join(os.path.dirname(__file__), "static")
_LISTED = 100


def _given(request: Request, name: str, kind: Any, default: object = None) -> Any:
    """From the path or the query, checked as the controller would check it."""
    value = request.path_params.get(name, request.query_params.get(name, default))
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StateError(f"bad {name}: {error}") from None


def _overview(source: PageSource, request: Request) -> object:
    return source.ask(cp.Overview()) | {"directory": printable(source.endpoint.name)}


def _timeline(source: PageSource, request: Request) -> object:
    return {"html": source.timeline(_given(request, "span", Id, 0) or None)}


def _jobs(source: PageSource, request: Request) -> object:
    state = _given(request, "state", State | None)
    selection, after = cp.Selection(states=state and [state]), _given(request, "after", Id, 0)
    found = list_jobs(source.ask, selection, after)
    # As in the counts, a job that was retried is left out.
    page = list(islice((job for job in found if not (state and job["retried_as"])), _LISTED))
    return {"jobs": page, "more": len(page) >= _LISTED}


def _job(source: PageSource, request: Request) -> object:
    job = _given(request, "job", Id)
    events = cp.ListEvents(job, _given(request, "after", Id, 0), wait=False)
    return {"job": source.ask(cp.ShowJob(job)), "events": source.ask(events)}


def _processes(source: PageSource, request: Request) -> object:
    return source.ask(cp.ListProcesses(_given(request, "job", Id)))


def _output(source: PageSource, request: Request) -> object:
    """`data` is in base64."""
    job, stream = _given(request, "job", Id), _given(request, "stream", OutputStream)
    place = (_given(request, name, Id, 0) for name in ("offset", "attempt"))
    return source.ask(cp.ReadOutput(job, stream, *place))


def _stop_job(source: PageSource, request: Request) -> None:
    job = _given(request, "job", Id)
    source.request_stop(cp.AwaitJobs(cp.Selection([(job, job)]), _given(request, "mode", StopMode)))


def _stop_pilot(source: PageSource, request: Request) -> None:
    stop_mode = _given(request, "mode", PilotStopMode)
    source.request_stop(cp.AwaitPilots(stop_mode, [_given(request, "pilot", Id)]))


def _drain(source: PageSource, request: Request) -> object:
    return source.ask(cp.Drain(_given(request, "node", str), "drained from the web page"))


def _undrain(source: PageSource, request: Request) -> object:
    return source.ask(cp.Drain(_given(request, "node", str), None))


_ROUTES: dict[str, Callable[[PageSource, Request], object]] = {
    "GET /api/overview": _overview,
    "GET /api/timeline": _timeline,
    "GET /api/jobs": _jobs,
    "GET /api/jobs/{job}": _job,
    "GET /api/jobs/{job}/processes": _processes,
    "GET /api/jobs/{job}/output/{stream}": _output,
    "POST /api/jobs/{job}/{mode}": _stop_job,
    "POST /api/pilots/{pilot}/{mode}": _stop_pilot,
    "POST /api/nodes/{node}/drain": _drain,
    "POST /api/nodes/{node}/undrain": _undrain,
}


def _application(source: PageSource, token: str) -> ASGIApp:
    def route(line: str, answer: Callable[[PageSource, Request], object]) -> Route:
        def endpoint(request: Request) -> Response:
            try:
                status, value = 200, answer(source, request)
            except StateError as error:
                why = printable(str(error))
                status, value = 503 if isinstance(error, NoService) else 400, {"error": why}
            return Response(msgspec.json.encode(value), status, media_type="application/json")

        method, path = line.split()
        return Route(path, endpoint, methods=[method])

    registry = CollectorRegistry()
    registry.register(Metrics(source))

    def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/", lambda request: FileResponse(f"{_STATIC}/index.html")),
        Route("/metrics", metrics),
        Mount("/static", StaticFiles(directory=_STATIC)),
        *(route(line, answer) for line, answer in _ROUTES.items()),
    ]
    return TokenGuard(Starlette(routes=routes), token)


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
