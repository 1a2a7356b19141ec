"""The routes under /api. Each is a request or two to the controller, in a thread."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from sexton.client.blocking import follow_output, list_groups, list_jobs
from sexton.model.jobs import Id, OutputStream, State
from sexton.model.pilots import PilotStopMode
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode
from sexton.store.state_dir import NoService
from sexton.web.parameters import given, number
from sexton.web.source import PageSource
from sexton.web.table import as_texts
from sexton.web.table_routes import TableRoutes

_LISTED = 100


def _service(source: PageSource, request: Request) -> object:
    """`down` says why the page shows only what the journal has."""
    down = None
    try:
        source.ask(cp.Status())
    except NoService as error:
        source.read(cp.Status())
        down = printable(str(error))
    return {"directory": printable(source.endpoint.name), "down": down}


def _overview(source: PageSource, request: Request) -> object:
    return source.read(cp.Overview()) | {"directory": printable(source.endpoint.name)}


def _timeline(source: PageSource, request: Request) -> object:
    return {"html": source.timeline(number(request, "span") or None)}


def _newest(request: Request, items: list[dict[str, Any]]) -> object:
    skipped = number(request, "from")
    return {"items": items[::-1][skipped : skipped + _LISTED], "total": len(items)}


def _groups(source: PageSource, request: Request) -> object:
    word = given(request, "q", str, "").casefold()
    return _newest(request, [g for g in list_groups(source.read) if word in g["name"].casefold()])


def _group(source: PageSource, request: Request) -> object:
    return source.read(cp.ListGroups(name=given(request, "group", str)))["groups"][0]


def _pilots(source: PageSource, request: Request) -> object:
    return _newest(request, source.read(cp.ListPilots()))


def _pilot(source: PageSource, request: Request) -> object:
    """`log` is in base64."""
    pilot = given(request, "pilot", Id)
    log = source.read(cp.ReadPilotLog(pilot))
    (view,) = (each for each in source.read(cp.ListPilots()) if each["id"] == pilot)
    nodes = [each for each in source.read(cp.ListNodes()) if each["pilot"] == pilot]
    return {"pilot": view, "nodes": nodes[:_LISTED], "total_nodes": len(nodes), "log": log}


def _jobs(source: PageSource, request: Request) -> object:
    state = given(request, "state", State | None)
    found = list_jobs(source.read, cp.Selection(states=state and [state]), number(request, "after"))
    # As in the counts, a job that was retried is left out.
    page = list(islice((job for job in found if not (state and job["retried_as"])), _LISTED))
    return {"jobs": page, "more": len(page) >= _LISTED}


def _job(source: PageSource, request: Request) -> object:
    job = given(request, "job", Id)
    events = cp.ListEvents(job, number(request, "after"), wait=False)
    view = source.read(cp.ShowJob(job))
    return {"job": view | {"results": as_texts(view["results"])}, "events": source.read(events)}


def _processes(source: PageSource, request: Request) -> object:
    return source.ask(cp.ListProcesses(given(request, "job", Id)))


def _output(source: PageSource, request: Request) -> object:
    """`data` is in base64."""
    job, stream = given(request, "job", Id), given(request, "stream", OutputStream)
    offset, attempt, last = (number(request, name) for name in ("offset", "attempt", "last"))
    only_that = given(request, "only", bool, False)
    return source.read(cp.ReadOutput(job, stream, offset, attempt, only_that, last))


def _download(source: PageSource, request: Request) -> Response:
    job, stream = given(request, "job", Id), given(request, "stream", OutputStream)
    asked = number(request, "attempt")
    attempt = source.read(cp.ReadOutput(job, stream, 0, asked, bool(asked), 1))["attempt"]
    places = {stream: (0, attempt)} if attempt else {}
    pieces = follow_output(source.read, job, places, wait=False, only_that=True)
    headers = {"Content-Disposition": f'attachment; filename="job{job}.{attempt}.{stream}.txt"'}
    return StreamingResponse((data for _, data in pieces), 200, headers, "text/plain")


def _stop_job(source: PageSource, request: Request) -> None:
    job = given(request, "job", Id)
    source.request_stop(cp.AwaitJobs(cp.Selection([(job, job)]), given(request, "mode", StopMode)))


def _stop_pilot(source: PageSource, request: Request) -> None:
    stop_mode = given(request, "mode", PilotStopMode)
    source.request_stop(cp.AwaitPilots(stop_mode, [given(request, "pilot", Id)]))


def _drain(source: PageSource, request: Request) -> object:
    return source.ask(cp.Drain(given(request, "node", str), "drained from the web page"))


def _undrain(source: PageSource, request: Request) -> object:
    return source.ask(cp.Drain(given(request, "node", str), None))


_ROUTES: dict[str, Callable[[PageSource, Request], object]] = {
    "GET /api/service": _service,
    "GET /api/overview": _overview,
    "GET /api/timeline": _timeline,
    "GET /api/groups": _groups,
    "GET /api/group": _group,
    "GET /api/pilots": _pilots,
    "GET /api/pilots/{pilot}": _pilot,
    "GET /api/jobs": _jobs,
    "GET /api/jobs/{job}": _job,
    "GET /api/jobs/{job}/processes": _processes,
    "GET /api/jobs/{job}/output/{stream}": _output,
    "GET /api/jobs/{job}/output/{stream}/download": _download,
    "POST /api/jobs/{job}/{mode}": _stop_job,
    "POST /api/pilots/{pilot}/{mode}": _stop_pilot,
    "POST /api/nodes/{node}/drain": _drain,
    "POST /api/nodes/{node}/undrain": _undrain,
}


def routes(source: PageSource) -> dict[str, Callable[[Request], object]]:
    """By method and path. Each gives a response, or what is to be sent as JSON."""
    tables = TableRoutes(source)
    return {line: partial(answer, source) for line, answer in _ROUTES.items()} | {
        "GET /api/table": tables.rows,
        "GET /api/table/causes": tables.causes,
        "GET /api/table/points": tables.points,
        "GET /api/table.csv": tables.csv,
        "POST /api/table/retry": tables.retry,
    }
