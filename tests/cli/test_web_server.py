"""`sexton web` over plain HTTP: who is let in, bad input, processes and the metrics."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from support import cli, pages, procs

import sexton


def test_only_the_token_from_the_page_itself_is_let_in(service):
    service.up()
    job = service.submit("sleep 600")
    service.until(job, "running")
    with pages.server() as server:
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        bound = {each[1] for each in sockets if each[1].endswith(f":{server.port:04X}")}
        assert bound == {f"0100007F:{server.port:04X}"}

        kill = f"/api/jobs/{job}/kill"
        for path, method in (("/", "GET"), ("/metrics", "GET"), (kill, "POST")):
            for wrong in ("", "Bearer ", "Bearer é", f"Bearer {server.token[:-1]}"):
                assert server.ask(path, method, Authorization=wrong)[0] == 401
            for host in ("example.test", f"localhost.example.test:{server.port}"):
                assert server.ask(path, method, Host=host)[0] == 403
            for origin in ("null", "http://example.test", f"http://127.0.0.1:{server.port + 1}"):
                assert server.ask(path, method, Origin=origin)[0] == 403
        assert server.ask(kill)[0] == 405
        assert server.ask("/static/../guard.py", Authorization="")[0] == 404
        assert server.ask("/static/../api/overview", Authorization="")[0] == 404
        assert server.ask(f"/?token={server.token}", Authorization="")[0] == 200
        assert server.ask("/", Host="localhost:9", Origin="http://localhost:9")[0] == 200

        for rest in ("x", "-1", 2**64, "2", "1/output/x", "1/output/stdout?offset=-1"):
            assert server.ask(f"/api/jobs/{rest}")[0] == 400
        for path in ("jobs?state=x", "timeline?span=x"):
            assert server.ask(f"/api/{path}")[0] == 400
        for path in ("jobs/1/x", "jobs/2/kill", "pilots/1/kill", "nodes/%ff/drain"):
            assert server.ask(f"/api/{path}", "POST")[0] == 400
        assert service.job(job)["state"] == "running"

        second = cli.sexton(f"web --port {server.port}")
        assert (second.returncode, second.stdout) == (2, b"")
        assert b"choose another with --port" in second.stderr


def test_metrics_follow_the_service_as_it_comes_and_goes(service, monkeypatch):
    monkeypatch.setenv("SEXTON_WEB_TOKEN", "a-token-that-lasts+&")

    def scrape():
        families = text_string_to_metric_families(server.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *each.labels.values()): each.value for each in samples}

    with pages.server() as server:
        assert server.token == "a-token-that-lasts+&"
        assert scrape() == {("sexton_up",): 0}
        controller = service.up()
        service.until(service.submit("exit 1"), "failed")
        service.until(service.submit("sleep 600"), "running")
        found = scrape()
        assert found["sexton_jobs", "running"] == found["sexton_jobs", "failed"] == 1
        assert found["sexton_resource_used", "here", "cpus"] == 1
        assert found["sexton_resource_capacity", "here", "cpus"] == 2
        assert found["sexton_up",] == found["sexton_nodes", "up"] == 1

        os.kill(controller, signal.SIGSTOP)
        status, text = server.ask("/api/overview")
        os.kill(controller, signal.SIGCONT)
        assert status == 503 and "does not answer" in text
        assert scrape()["sexton_up",] == 1
        service.ok("down --timeout 0")
        assert scrape() == {("sexton_up",): 0}


def test_a_function_shows_its_own_processes_and_no_others(containment, service):
    service.up()
    service.until(service.submit("sleep 500"), "running")
    with pages.server() as server, sexton.connect() as pool:
        job = pool.submit(os.system, "setsid sleep 600 & sleep 600")
        sleepers = cli.sleepers(2)
        (tree,) = json.loads(server.ask(f"/api/jobs/{job.id}/processes")[1])
        commands = {each["pid"]: each["command"] for each in tree["processes"]}
        assert [commands[pid] for pid in sleepers] == ["sleep 600"] * 2
        assert not set(commands) & set(procs.running("sleep 500"))
        assert server.ask(f"/api/jobs/{job.id}/kill", "POST")[0] == 200
        assert job.wait() == "cancelled"
        assert server.ask(f"/api/jobs/{job.id}/processes") == (200, "[]")


def test_without_the_extra_web_says_so_and_report_works(service):
    script = (
        "import sys; sys.modules.update(starlette=None, uvicorn=None, prometheus_client=None); "
        "from sexton.cli.main import main; main()"
    )
    web = subprocess.run([sys.executable, "-c", script, "web"], capture_output=True)
    assert (web.returncode, web.stdout) == (2, b"")
    assert web.stderr == b"sexton: the page needs an extra: pip install 'sexton[web]'\n"
    service.up()
    subprocess.run([sys.executable, "-c", script, "report", "r.html"], check=True)
    assert "No job has run yet" in Path("r.html").read_text()
