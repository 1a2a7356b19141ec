"""The live page, in a real browser against a real service."""

import os
import signal

from playwright.sync_api import expect
from support import cli, pages, procs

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
        expect(page.locator("#pilots")).to_be_hidden()
        assert service.json("pilot list")[0]["state"] == "killed"

        os.kill(controller, signal.SIGKILL)
        expect(page.locator("#away")).to_contain_text("has died")
        service.up("")
        expect(page.locator("#away")).to_be_hidden()
        page.locator(f"#timeline rect.running[data-job='{job}']").dispatch_event("click")
        page.get_by_role("button", name="Kill").click()
        expect(page.locator("#state")).to_have_text("cancelled (kill)")
        assert procs.running("sleep 600") == []
