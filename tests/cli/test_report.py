"""`sexton report`, and the timeline that it shares with the live page."""

import json
import os
import re
import signal
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import cli, pages, procs

import sexton
from sexton.client.offline import RecordsClient
from sexton.client.transports.endpoint import Endpoint
from sexton.web import drawing, report, report_data
from sexton.web import timeline as bands

MARKUP = "</title></svg><script>alert(1)</script>"


def tags(page):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag], dict(attributes))
    parser.feed(page)
    return found


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def test_a_report_needs_no_service_and_changes_no_job(service):
    service.up("-j2 --name here --housekeeping 'sleep 0.05'")
    slow = service.submit("sleep 0.3", "--name slow")
    failed = service.submit("exit 3", f"--name '{MARKUP}'")
    service.until(slow, "done")
    service.until(failed, "failed")
    service.ok("drain here")
    queued = service.submit("touch ran")
    service.ok("report live.html")
    events = service.events()
    service.ok("down")

    service.ok("report dead.html")
    assert procs.below() == []
    for name in ("live.html", "dead.html"):
        page = Path(name).read_text()
        assert not tags(page) & {"link", "src"} and "<script>" not in page
        assert "<b>3</b>jobs" in page and "<b>1</b>queued" in page
        for kind, job in (("running", slow), ("failed", failed), ("housekeeping", slow)):
            assert re.search(f'<rect class="{kind}[^>]* data-job="{job}"', page)
        assert re.search(r"<tbody><tr><td[^>]*><a [^>]*>1</a></td><td[^>]*>slow<", page)
        assert "&lt;script&gt;alert(1)" in section(page, "failures")
        assert ">exit 3<" in section(page, "failures")
        assert "2 CPUs" in section(page, "utilisation")
    service.up("-j2 --name here")
    assert [each for each in service.events() if "job" in each][-1] == events[-1]
    assert service.job(queued)["state"] == "queued" and not os.path.exists("ran")


def test_a_report_after_a_crash_leaves_the_running_job_alone(service):
    controller = service.up()
    job = service.submit("sleep 600")
    service.until(job, "running")
    sleepers = cli.sleepers(1)
    os.kill(controller, signal.SIGKILL)
    service.ok("report r.html")
    assert "<b>1</b>running" in Path("r.html").read_text()
    service.up("")
    assert service.job(job)["state"] == "running" and cli.sleepers(1) == sleepers


def test_a_report_says_what_is_wrong_and_writes_nothing(service):
    def complaint(line):
        done = cli.sexton(line)
        assert done.returncode == 2 and done.stderr.count(b"\n") == 1
        return done.stderr.decode()

    assert "holds no journal" in complaint("report r.html")
    assert not service.state.exists()
    service.ok("run --state state -- true")
    assert "cannot write" in complaint("report missing/r.html")
    (service.state / "journal.db").write_bytes(b"x" * 4096)
    assert "is damaged" in complaint("report r.html")
    assert not os.path.exists("r.html")


def test_a_report_overwrites_only_a_report(service):
    service.ok("run --state state -- true")
    for name, text in {"grid.csv": "a,b\n", "own.html": "<!doctype html><title>Mine"}.items():
        Path(name).write_text(text)
        done = cli.sexton(f"report {name}")
        assert (done.returncode, Path(name).read_text()) == (2, text)
        assert b"is not a report" in done.stderr
    service.ok("report r.html")
    service.ok("report r.html")


def test_a_run_that_was_stopped_and_resumed_counts_each_input_once(service):
    line = "run --state state -j2 --range 1-400 -- sh -c '[ $0 != 2 ] || [ -e mended ]' {}"
    assert cli.sexton(line.replace("-j2", "-j1 --max-fails 1")).returncode == 1
    service.ok("report r.html")
    page = Path("r.html").read_text()
    assert "<b>400</b>jobs" in page and "<b>398</b>not submitted" in page
    assert "2/400" in service.ok("groups")

    Path("mended").touch()
    service.ok(line)
    service.ok("report r.html")
    assert "<b>400</b>jobs</li><li><b>400</b>done</li><li><b>" in Path("r.html").read_text()
    with pages.browser(Path("r.html").absolute().as_uri()) as page:
        expect(page.locator("#pace")).to_have_text("400 of 400 jobs ended")
        expect(page.locator("#causes")).to_be_hidden()
        page.locator("#timeline rect.failed").last.dispatch_event("click")
        expect(page.locator("#title")).to_contain_text("Job 2:")
        expect(page.locator("#facts")).to_contain_text("failed (exit 1)Retried as3")


def test_a_report_says_which_rows_it_had_no_room_for_and_keeps_its_marks(service, monkeypatch):
    cli.sexton("run --state state -j2 --range 1-300 -- sh -c '[ $0 != 250 ]' {}")
    monkeypatch.setattr(report_data, "MAX_ROWS", 50)
    monkeypatch.setattr(report, "_DRAWN_BANDS", 1)
    with closing(RecordsClient(Endpoint.chosen(service.state, None))) as client:
        Path("r.html").write_text(report.make(client.ask, "cut"))
    with pages.browser(Path("r.html").absolute().as_uri()) as page:
        expect(page.locator("#shown")).to_contain_text("of the 300; `sexton list --csv` has all")
        expect(page.locator("#jobs tbody")).to_contain_text("failed (exit 1)")
        page.locator("#timeline rect.mark").click()
        expect(page.locator("#title")).to_contain_text("Job 250:")
        page.keyboard.press("Escape")
        band = page.locator("#timeline a[href*='ids='][href*=',']").first
        ids = band.get_attribute("href").partition("=")[2].split(",")
        band.dispatch_event("click")
        expect(page.locator("#jobs td:first-child")).to_have_text(ids)


@pytest.mark.parametrize("hook", ["prolog", "housekeeping"])
def test_a_hook_that_fails_is_drawn_and_listed_as_that(service, hook):
    service.up(f"-j1 --name here --{hook} 'exit 7'")
    service.submit("true")
    procs.until(lambda: any(each["type"] == "release" for each in service.events()))
    service.ok("report r.html")
    page = Path("r.html").read_text()
    assert re.search(f">here<.*>{hook}<.*status 7", section(page, "hooks"))
    drawn = set(re.findall(r'<rect class="(\w+)[^>]*data-job', page)) - {"held"}
    assert drawn == ({"hook"} if hook == "prolog" else {"running", "hook"})


def test_idle_time_is_labelled_and_a_span_reaches_back_from_now():
    grant = b'{"resources": {"cpus": 1}}'
    events = [(0, "grant", 1), (10, "release", 1), (3610, "grant", 2), (3620, "release", 2)]
    moments = [(0, 1e9 + at, event, job, job, "n", grant, "") for at, event, job in events]
    timeline = bands.Timeline(100)
    timeline.add({"moments": moments, "upto": 1, "last": 1, "held": None, "time": 0})
    assert ">idle 1:00:00<" in drawing.draw(timeline, 100)
    assert ">idle 30 s<" in drawing.draw(timeline, 100, 60, 1e9 + 3650)
    assert "The last ended 0:10:00 ago" in drawing.draw(timeline, 100, 60, 1e9 + 4220)


def test_a_timeline_that_skips_events_keeps_the_job_that_ran_throughout(service):
    service.up("-j2 --name here")
    service.until(service.submit("sleep 600", "--name steady"), "running")
    with sexton.connect() as pool:
        for job in [pool.submit(abs, each) for each in range(3000)]:
            job.result()
    with pages.server() as server:
        drawn = json.loads(server.ask("/api/timeline")[1])["html"]
    assert "Earlier jobs are in the report" in drawn
    assert drawn.count('<rect class="lane"') == 2 and drawn.count("<rect") < 500
    assert re.search(r'x="0.00%" width="100.00%"[^>]*><title>job 1 steady\nrunning', drawn)
    service.ok("report r.html")
    assert jobs_drawn(Path("r.html").read_text()) == 3001


def test_a_job_on_two_nodes_has_its_lanes_and_processes_on_each(service):
    service.up("-j2 --name here --listen 127.0.0.1:0")
    service.agent("there", "-j2")
    job = service.submit("exec sleep 600", "--nodes 2 --cpus 2")
    sleepers = cli.sleepers(2)

    def pids():
        trees = json.loads(server.ask(f"/api/jobs/{job}/processes")[1])
        return sorted(each["pid"] for tree in trees for each in tree["processes"])

    with pages.server() as server:
        procs.until(lambda: pids() == sorted(sleepers))
        drawn = json.loads(server.ask("/api/timeline")[1])["html"]
    assert drawn.count('<rect class="lane"') == jobs_drawn(drawn) == 4


def test_a_stuck_job_is_named_when_its_run_is_out_of_sight():
    events = ["grant", "start", "stopping", "stuck"]
    grant = b'{"resources": {"cpus": 1}}'
    moments = [(0, 1e9 + at, event, 7, 1, "n", grant, "copy") for at, event in enumerate(events)]
    timeline = bands.Timeline(100)
    timeline.add({"moments": moments, "upto": 1, "last": 1, "held": None, "time": 1e9 + 600})
    drawn = drawing.draw(timeline, 100, span_s=60)
    assert re.findall(r'<rect class="(\w+)[^>]*data-job', drawn) == ["stuck"]
    assert ">7 copy</text>" in drawn


def jobs_drawn(page):
    merged = sum(int(each.replace(",", "")) for each in re.findall(r"<title>([\d,]+) jobs", page))
    return merged + len(re.findall(r"\n(?:running|failed), ", page))


def test_a_report_of_many_jobs_is_small_and_leaves_none_out():
    jobs, slots = 100_000, 50
    moments = [(0, 1e9, "join", None, None, "n", b'{"total": {"cpus": %d}}' % (2 * slots), None)]
    grant = b'{"resources": {"cpus": 1}}'
    finish = b'{"wall_time": 1, "cpu_time": 1, "peak_memory": 1%s}'
    for first in range(0, jobs, slots):
        now = 1e9 + first // slots
        for job in range(first, first + slots):
            moments.append((0, now, "grant", job, job, "n", grant, "&" * 200))
            moments.append((0, now, "start", job, job, "n", None, None))
        for job in range(first, first + slots):
            detail = finish % (b', "reason": "exit"' * (job == 77_777))
            moments.append((0, now + 1, "finish", job, job, "n", detail, None))
            moments.append((0, now + 1, "release", job, job, "n", None, None))
    answers = {
        "Status": {"last_event": 1},
        "ListTimelineEvents": {"moments": moments, "upto": 1, "last": 1, "held": None, "time": 0},
        "ListChanged": {"jobs": [], "upto": 1, "last": 1, "counts": {}, "began": 0, "revision": 0},
        "ListRows": {"rows": [], "next": 0},
        "ListGroups": {"groups": []},
    }
    page = report.make(lambda question: answers[type(question).__name__], "many")
    assert len(page.encode()) < 5_000_000
    assert jobs_drawn(page) == jobs
    assert page.count(", 1 failed") == page.count("failed mark") == 1
    assert re.search('href="#job/77777"[^>]*><rect class="failed mark"', page)
    assert "<b>50%</b>of the CPUs held" in page
