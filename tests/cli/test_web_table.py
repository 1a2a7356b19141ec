"""A group's table, failures and pictures, which the page and the report must show alike."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import cli, pages, procs

import sexton

MARKUP = "</script><img src=x id=planted>"
LONG = "x" * 300
SCRIPT = f"""
[ $1 = 8 ] && [ ! -e mended ] && sleep 600
[ $2 = sgd ] && [ $0 = 0.1 ] && printf '5%%\\r\\033[1mError\\033[0m at step %s\\n' $1 >&2 && exit 3
echo "loss=$1${{0#0}}" >$SEXTON_RESULT; echo 'note==1+1 {MARKUP}' >>$SEXTON_RESULT
echo seed=12345678901234567$1 >>$SEXTON_RESULT
"""


@pytest.fixture
def study(service):
    """Of its ten jobs, 5 and 6 exit with 3, and 9 and 10 run out of time."""
    rows = [f"{lr},{d},{opt}" for opt in ("adam", "sgd") for lr in (0.1, 0.001) for d in (2, 10)]
    Path("grid.csv").write_text("\n".join(["lr,depth,opt", *rows, "0.01,8,adam", "0.001,8,sgd"]))
    Path("fit.sh").write_text(SCRIPT)
    service.up("-j4")
    limits = "--memory 200M --timeout 2s --grace 0"
    command = f"sh -c 'eval \"$(cat fit.sh)\"' {{lr}} {{depth}} {{opt}} {LONG} end{{#}}"
    service.ok(f"submit --group fit --table grid.csv {limits} -- {command}")
    assert cli.sexton("wait --all").returncode == 1


@contextlib.contextmanager
def opened(service, kind, view, **settings):
    with contextlib.ExitStack() as stack:
        if kind == "page":
            address = stack.enter_context(pages.server()).address
        else:
            service.ok("report r.html")
            address = Path("r.html").absolute().as_uri()
        yield stack.enter_context(pages.browser(f"{address}#{view}", **settings))


def expect_jobs(page, *ids):
    expect(page.locator("#jobs td:first-child")).to_have_text(list(map(str, ids)))


def points(page, name):
    return page.evaluate(
        f"""Chart.getChart(document.querySelector("#{name} canvas")).data.datasets
            .map(({{ data }}) => data.map(({{ id, x, y }}) => [id, x, y]))"""
    )


@pytest.mark.parametrize("kind", ["page", "report"])
def test_search_sort_plot_and_download(service, study, kind):
    with opened(service, kind, "group/fit") as page:
        expect_jobs(page, *range(1, 11))
        expect(page.locator("#pace")).to_have_text("10 of 10 jobs ended")
        first = page.locator("#jobs tbody tr").first
        for text in (f"=1+1 {MARKUP}", "123456789012345672", "x end1"):
            expect(first).to_contain_text(text)
        assert page.locator("#planted").count() == 0

        causes = page.locator("#causes article")
        expect(causes.locator("h3")).to_contain_text(["exit 3: Error at step …", "out of time"])
        expect(causes.locator("p")).to_contain_text(["All have lr=0.1 opt=sgd.", "have depth=8."])
        expect(causes.locator("pre").first).to_have_text("Error at step 10")
        page.get_by_role("button", name="List: ran out of time").press("Enter")
        expect_jobs(page, 9, 10)
        expect(page.locator("#shown")).to_have_text("2 jobs, out of 10.")
        page.locator("#any-cause").click()

        page.locator("#jobs").get_by_role("button", name="loss").press("Enter")
        expect_jobs(page, 3, 7, 1, 4, 8, 2, 5, 6, 9, 10)
        page.keyboard.press("Enter")
        expect_jobs(page, 2, 4, 8, 1, 3, 7, 5, 6, 9, 10)
        for search, ids in {
            "ADAM end4": [4], "lr=1e-1 Opt!=sgd": [2, 1], "loss>=10": [2, 4, 8], "no=such": [],
            '"at step"': [5, 6], "' OR 1 --": [], "time>1.9s": [9, 10],
            "memory>1K seed=123456789012345672": [1, 3, 7], "loss=nan": [], "loss<inf job>7": [8],
            "depth<9": [1, 3, 7, 5, 9, 10],
        }.items():  # fmt: skip
            page.fill("#search", search)
            expect_jobs(page, *ids)
            if search == "no=such":
                expect(page.locator("#shown")).to_contain_text("no=such names no column")
        page.select_option("#only", "done")
        page.select_option("#by", "param:opt")
        expect(page).to_have_url(re.compile("state=done.*by=param"))
        page.reload()
        expect_jobs(page, 1, 3, 7)

        expect(page.locator("#results figcaption")).to_contain_text("loss against lr, for 3 of")
        adam, sgd = points(page, "results")
        assert (sorted(adam), sgd) == ([[1, 0.1, 2.1], [3, 0.001, 2.001]], [[7, 0.001, 2.001]])
        expect(page.locator("#memory figcaption")).to_contain_text("They asked for 200 MiB")
        used = {job["id"]: job["peak_memory"] / 2**20 for job in service.json("list")}
        assert sorted(points(page, "memory")[0]) == [[n, n, used[n]] for n in (1, 3, 7)]

        table = pages.downloaded(page, "#csv").decode().splitlines()
        listed = service.ok("list --group fit --csv").splitlines()
        assert table == [listed[at] for at in (0, 1, 3, 7)] and ",'=1+1" in table[1]

        place = """Chart.getChart(document.querySelector("#results canvas")).getDatasetMeta(0)
            .data.map(({ x, y }) => ({ x, y })).sort((a, b) => b.x - a.x)[0]"""
        page.locator("#results canvas").click(position=page.evaluate(place))
        expect(page.locator("#title")).to_contain_text("Job 1:")
        expect(page.locator("#facts")).to_contain_text("seed=123456789012345672")
        page.keyboard.press("Escape")
        expect_jobs(page, 1, 3, 7)

        page.set_viewport_size({"width": 375, "height": 700})
        for view, part in (
            ("group/fit", "#causes h3"),
            ("", "#timeline svg"),
            ("job/5", "#stderr"),
        ):
            page.evaluate(f"location.hash = '{view}'")
            expect(page.locator(part).first).to_be_visible()
            procs.until(lambda: pages.beyond_the_edge(page) == [])


def test_retry_a_cause_with_more_time_and_watch_the_list_follow(service, study):
    with opened(service, "page", "") as page:
        page.locator("#groups").get_by_role("link", name="4", exact=True).click()
        expect_jobs(page, 5, 6, 9, 10)
        retry = page.get_by_role("button", name="Retry: ran out of time")
        retry.press("Enter")
        expect(page.locator("#question")).to_have_text("Retry 2 jobs?")
        page.keyboard.press("Escape")
        expect(page.locator("#retrying")).to_be_hidden()
        assert len(service.json("list --all")) == 10

        Path("mended").touch()
        page.locator("#jobs td", has_text="end5").select_text()
        retry.evaluate("button => button.click()")
        expect(page.get_by_label("Timeout")).to_have_value("4s")
        page.get_by_label("Memory", exact=True).fill("lots")
        page.keyboard.press("Enter")
        expect(page.locator(".refusal")).to_contain_text("lots")
        page.get_by_label("Memory", exact=True).fill("300M")
        page.get_by_label("Timeout").fill("1m")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_have_text("Retried 2 jobs.")
        expect_jobs(page, 5, 6)
        expect(page.locator("#causes h3")).to_have_count(1)
        job = service.job(12)
        assert (job["timeout"], job["needs"]["memory"]) == (60, 300 << 20)

        selected = page.locator("#pace")
        expect(selected).to_have_text("10 of 10 jobs ended")
        selected.select_text()
        service.ok("forget 5")
        expect_jobs(page, 6)
        assert page.evaluate("getSelection().toString()") == "10 of 10 jobs ended"
        page.evaluate("getSelection().empty()")
        expect(selected).to_have_text("9 of 9 jobs ended")


def test_find_a_job_among_thousands_and_stop_the_reading(service):
    service.up("-j0")
    service.ok("submit --group many --name 'sim-{}' --range 1-5000 -- true")
    service.ok("submit --group vast --range 1-9000000 -- true")
    with opened(service, "page", "group/many") as page:
        expect(page.locator("#shown")).to_have_text("1 to 100 of 5,000 jobs.")
        page.get_by_role("button", name="Next").click()
        expect_jobs(page, *range(101, 201))
        page.fill("#search", "SIM-4321")
        expect_jobs(page, 4321)
        service.ok("cancel 4321")
        expect(page.locator("#jobs tbody")).to_contain_text("cancelled")

        page.goto(page.url.partition("#")[0] + "#group/vast")
        expect(page.locator("#working")).to_contain_text("of 9,000,000 jobs")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#working")).to_contain_text("Stopped after")
        expect(page.locator("#jobs tbody tr")).to_have_count(100)


def test_the_table_follows_changes_that_have_no_event(service):
    def states():
        answer = json.loads(server.ask("/api/table?group=later")[1])
        return not answer["reading"] and [row["state"] for row in answer["rows"]]

    service.up("-j1")
    first = service.submit(cli.wait_for_file("go"))
    service.ok(f"submit --group later --after {first} -- sleep {{}} ::: 600 601")
    with pages.server() as server:
        procs.until(lambda: states() == ["waiting", "waiting"])
        Path("go").touch()
        procs.until(lambda: states() == ["running", "queued"])
        for query in ("group=none", "ids=1;2", "state=x", "from=-1", f"q={'x' * 501}"):
            assert server.ask(f"/api/table?{query}")[0] == 400
        assert server.ask("/api/table/retry?last=9&timeout=soon", "POST")[0] == 400


def whole(server, route):
    while (answer := json.loads(server.ask(route)[1])).get("reading"):
        pass
    return answer


def test_a_directory_that_is_made_anew_shows_nothing_of_the_old_one(service):
    with pages.server() as server:
        for name in ("old", "new"):
            shutil.rmtree(service.state, ignore_errors=True)
            Path("result").write_text(f"{name}=1")
            service.ok("run --state state --group g -- sh -c 'cp result $SEXTON_RESULT'")
            table = whole(server, "/api/table?group=g")
            assert (table["results"], table["rows"][0]["results"]) == ([name], {name: "1"})


def test_exceptions_are_told_apart_by_their_first_line_and_forgotten_jobs_go(service):
    def fail(words):
        raise RuntimeError(f"{words}\nRun it again to learn more.")

    service.up()
    with pages.server() as server, sexton.connect() as pool:
        for words, timeout in (("no room", 90), ("no room", 60), ("bad index", 60)):
            pool.options(timeout=timeout).submit(fail, words).wait()
        assert whole(server, "/api/table")["matches"] == 3
        causes = whole(server, "/api/table/causes")["causes"]
        assert [(each["cause"], each["most"]["timeout"]) for each in causes] == [
            ("RuntimeError: no room", 90), ("RuntimeError: bad index", 60),
        ]  # fmt: skip
        service.ok("forget 1")
        pool.submit(int).result()
        assert [row["id"] for row in whole(server, "/api/table")["rows"]] == [2, 3, 4]
