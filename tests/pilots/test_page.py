"""The web page shows real pilots, the nodes of an MPI job, and a pilot's log after its end."""

import re

import clusters
from playwright.sync_api import expect
from support import pages


def test_pilots_and_a_job_on_their_nodes(slurm, ssh, service):
    service.up("-j0")
    service.ok(f"pilot add {slurm.flags(nodes=2, cpus=1, setup=['echo loaded the modules'])}")
    job = service.submit(clusters.SLEEP, "--nodes 2 --launch once")
    service.until(job, "running")
    service.ok(f"pilot add {ssh.flags(cpus=1)}")
    with pages.server() as server, pages.browser(server.address) as page:
        rows = page.locator("#pilots tbody tr")
        expect(rows).to_contain_text(
            [re.compile("runningssh.*1 of 1"), re.compile("slurm.*2 of 2")]
        )
        both = re.compile(r"node\d\.p1\S*, node\d\.p1")
        expect(page.locator("#running")).to_contain_text(both)
        page.locator("#running").get_by_role("link").click()
        expect(page.locator("#facts")).to_contain_text(both)
        page.keyboard.press("Escape")
        service.ok("pilot cancel 1 2")
        expect(rows).to_contain_text(["donessh", "doneslurm"])
        service.ok("down")
        page.locator("#pilots").get_by_role("link", name="1").click()
        expect(page.locator("#log")).to_contain_text("loaded the modules")
        expect(page.locator("#nodes tbody tr")).to_contain_text(["left", "left"])
