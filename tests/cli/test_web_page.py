"""The live page, in a real browser against a real service."""

import os
import re
import signal

from playwright.sync_api import expect
from support import cli, pages, procs

import sexton

MARKUP = "<img src=x id=planted></title></svg><b id=planted>"


def test_watch_a_job_start_read_its_output_cancel_it_and_see_it_end(service):
    service.up(f"-j1 --name here --housekeeping '{cli.wait_for_file('clean')}'")
    with pages.server() as server, pages.browser(server.address) as page:
        expect(page.locator("#progress")).to_have_text("No jobs yet")
        script = (
            f"trap '{cli.wait_for_file('stop')}; exit' TERM; echo '{MARKUP}'; "
            f"{cli.wait_for_file('more')}; echo später >&2; sleep 600 & wait"
        )
        service.submit(script, f"--name '{MARKUP}' --grace 5m")
        service.submit("exit 3")
        expect(page.locator("#running tbody tr")).to_contain_text(MARKUP)
        expect(page.locator("#next")).to_contain_text("job 2, which waits for 1 CPU")
        expect(page.locator("#timeline rect.running title")).to_contain_text("job 1 <img src=x")
        assert page.locator("#planted").count() == 0

        page.keyboard.type("/1\n")
        expect(page.locator("#stdout")).to_have_text(MARKUP)
        expect(page.locator("#title")).to_have_text(f"Job 1: {MARKUP}")
        open("more", "x").close()
        expect(page.locator("#stderr")).to_have_text("später")
        (sleeper,) = cli.sleepers(1)
        row = page.locator("#processes tr", has_text="└ sleep 600")
        expect(row.locator("td").nth(1)).to_have_text(str(sleeper))
        assert page.locator("#planted").count() == 0

        page.keyboard.press("Tab")
        expect(page.locator("#cancel")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("stopping")
        open("stop", "x").close()
        expect(page.locator("#state")).to_have_text("cancelled (cancel)")
        assert not procs.alive(sleeper)
        expect(page.locator("#story")).to_contain_text("housekeeping")
        expect(page.locator("#processes")).to_be_hidden()
        expect(page.locator("#cancel")).to_be_hidden()

        page.keyboard.press("Escape")
        expect(page.locator("#housekeeping tbody tr")).to_contain_text("cpus=1")
        for kind in ("running", "stopping", "housekeeping"):
            expect(page.locator(f"#timeline rect.{kind}[data-job='1']")).to_have_count(1)
        open("clean", "x").close()
        expect(page.locator("#progress")).to_have_text("2 of 2 jobs ended")
        page.get_by_role("link", name="1 failed").click()
        expect(page.locator("#jobs tbody tr")).to_contain_text("failed (exit 3)")
        page.goto(f"{server.address}#job/99")
        expect(page.locator("#refused")).to_have_text("there is no job 99")


def test_drain_kill_and_recover_from_a_dead_controller(service):
    controller = service.up("-j1 --name here")
    job = service.submit("trap '' TERM; sleep 600", "--grace 5m")
    service.ok("pilot add local --cpus 1")
    with pages.server() as server, pages.browser(server.address, color_scheme="dark") as page:
        page.get_by_role("button", name="Drain here").press("Enter")
        expect(page.locator("#trouble")).to_contain_text("drained from the web page")
        assert service.node("here")["state"] == "draining"
        expect(page.get_by_role("button", name="Undrain here")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("#trouble")).to_be_hidden()

        expect(page.locator("#pilots")).to_contain_text("1 of 1")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Kill pilot 1").click()
        expect(page.locator("#pilots")).to_contain_text("killed")
        expect(page.get_by_role("button", name="Kill pilot 1")).to_be_hidden()
        assert service.json("pilot list")[0]["state"] == "killed"

        os.kill(controller, signal.SIGKILL)
        expect(page.locator("#away")).to_contain_text("has died")
        service.up("")
        expect(page.locator("#away")).to_be_hidden()
        page.locator(f"#timeline rect.running[data-job='{job}']").dispatch_event("click")
        page.get_by_role("button", name="Kill").click()
        expect(page.locator("#state")).to_have_text("cancelled (kill)")
        assert procs.running("sleep 600") == []


def test_output_reads_as_in_a_terminal_for_any_attempt(service):
    service.up()
    script = (
        r"printf 'try %s\n10%%\r55%%\r\033[31mall\033[0m done\n' $SEXTON_ATTEMPT; "
        r"printf 'a: 1\nb: 1\n\033[2Aa: 2\n\033[2Kb: 2\n' >&2; "
        r"printf '\033]8;;javascript:x\033\\link\033]8;;\033\\' >&2; exit 1"
    )
    job = service.submit(script, "--retries 1 --timeout 90s")
    service.until(job, "failed")
    with pages.server() as server, pages.browser(f"{server.address}#job/{job}") as page:
        expect(page.locator("#stdout")).to_have_js_property("textContent", "try 2\nall done")
        expect(page.locator("#stderr")).to_have_js_property("textContent", "a: 2\nb: 2\nlink")
        expect(page.locator("#stderr")).to_be_in_viewport()
        expect(page.locator("#stdout [style]")).to_have_css("color", "rgb(201, 48, 44)")
        assert page.locator("#stderr a").count() == 0
        expect(page.locator("#facts")).to_contain_text("Timeout0:01:30Retries1")
        page.select_option("#attempt", "1")
        expect(page.locator("#stdout")).to_contain_text("try 1")
        expect(page.locator("#stdout-download")).to_have_attribute("href", re.compile("attempt=1"))
        assert pages.downloaded(page, "#stdout-download").startswith(b"try 1\n10%\r55%")
        page.reload()
        expect(page.locator("#stdout")).to_contain_text("try 1")


def test_a_long_log_is_read_from_its_end_and_a_selection_outlasts_updates(service):
    service.up()
    more, end = cli.wait_for_file("more"), cli.wait_for_file("end")
    job = service.submit(f"seq 2000000; touch began; {more}; echo later; {end}; seq 2000000")
    procs.until(lambda: os.path.exists("began"))
    with pages.server() as server, pages.browser(f"{server.address}#job/{job}") as page:
        pieces = []
        page.on("request", lambda asked: "/stdout?" in asked.url and pieces.append(asked.url))
        last = page.locator("#stdout > span").last
        expect(last).to_have_text("2000000")
        expect(page.locator("#stdout-note")).to_have_text("The end of 14.2 MiB.")
        last.select_text()
        open("more", "x").close()
        expect(last).to_have_text("later")
        assert page.evaluate("getSelection().toString().trim()") == "2000000"
        page.evaluate("getSelection().empty()")
        open("end", "x").close()
        expect(page.locator("#stdout-note")).to_have_text("The end of 28.4 MiB.")
        offsets = {int(re.search(r"offset=(\d+)", each)[1]) for each in pieces}
        assert not [each for each in offsets if 0 < each < 14_000_000]
        assert page.locator("#stdout > span", has_text="1990000").count() == 0
        page.locator("#stdout-earlier").click()
        expect(page.locator("#stdout > span", has_text="1990000")).to_have_count(1)


def test_who_holds_what_and_why_a_job_waits(service):
    service.up("-j2 --gpus 2 --name here")
    with pages.server() as server, sexton.connect() as pool, pages.browser(server.address) as page:
        pool.options(gpus=1, keep_warm=True).submit(abs, 1).result()
        with pool.options(gpus=1).actor(list) as actor:
            actor.append(1).result()
            expect(page.locator("#gpus tbody tr")).to_have_text(
                ["here0the warm worker of job 1", "here1the actor that is job 2"]
            )
            expect(page.locator("#workers tbody tr")).to_contain_text(
                ["actor2", "warm worker1idle"]
            )
            too_large = service.submit("true", "--cpus 9")
            first = service.submit("sleep 600")
            service.until(first, "running")
            behind = service.submit("true")
            expect(page.locator("#next")).to_contain_text(f"Next is job {behind}, which waits")
            expect(page.locator("#blocked")).to_contain_text(f"job {too_large}, which needs 9 CPUs")
            expect(page.locator("#pace")).not_to_contain_text("left")
            page.locator("#next a").first.click()
            page.locator("#why").get_by_role("link", name=str(first)).click()
            expect(page.locator("#title")).to_contain_text(f"Job {first}:")
            page.keyboard.type("/x")
            page.keyboard.press("Escape")
            expect(page.locator("#title")).to_contain_text(f"Job {behind}:")


def test_a_directory_that_is_down_is_read_only_and_can_come_up(service):
    service.ok("run --state state --group g -- sh -c 'echo said $0; exit $0' {} ::: 0")
    cli.sexton("run --state state --group g -- sh -c 'echo said $0; exit $0' {} ::: 0 1")
    with pages.server() as server, pages.browser(f"{server.address}#group/g") as page:
        expect(page.locator("#away")).to_contain_text("Read-only")
        expect(page.locator("#jobs tbody tr")).to_contain_text(["done", "failed (exit 1)"])
        expect(page.locator("#causes h3")).to_have_text("1 × exit 1")  # noqa: RUF001
        expect(page.get_by_role("button", name="Retry: exit 1")).to_be_hidden()
        assert server.ask("/api/table/retry?group=g&last=9", "POST")[0] == 503
        page.locator("#jobs").get_by_role("link", name="2", exact=True).click()
        expect(page.locator("#stdout")).to_have_text("said 1")
        page.keyboard.press("Escape")
        service.up()
        expect(page.locator("#away")).to_be_hidden()
        expect(page.get_by_role("button", name="Retry: exit 1")).to_be_visible()


def test_a_broken_control_sequence_hides_no_later_line(service):
    service.up()
    text = "a\n\x1b]0;title\nb\x9d\n\x1b[?1049hc\n\x1b[?1049ld\n\u200b" + "e" * 2500 + "\nend"
    with open("log", "w", encoding="utf-8") as file:
        file.write(text)
    job = service.submit("cat log")
    with pages.server() as server, pages.browser(f"{server.address}#job/{job}") as page:
        expect(page.locator("#stdout")).to_have_text(
            re.compile(r"^a\s+b\W\sc\sd\s\W?e{2400,}\send")
        )
