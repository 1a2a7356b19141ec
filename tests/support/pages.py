"""Starts `sexton web`, asks it over HTTP, and opens it in a real browser."""

import contextlib
import http.client
import os
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest

from support import cli

_FLAGS = "gpu quic background-networking component-update sync"


class Server:
    def __init__(self, process):
        self.process = process
        self.address = cli.read_line(process.stdout).decode().strip()
        self.port = urlsplit(self.address).port
        self.token = parse_qs(urlsplit(self.address).query)["token"][0]

    def ask(self, path, method="GET", **headers):
        """Returns the status and the text. The token is sent unless `Authorization` is given."""
        headers.setdefault("Authorization", f"Bearer {self.token}")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request(method, path, headers=headers)
            response = link.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def server(flags=""):
    with cli.started(f"web {flags}") as process:
        yield Server(process)
        process.terminate()
        assert b"Traceback" not in process.communicate(timeout=30)[1]


@contextlib.contextmanager
def browser(address, **settings):
    """Gives a page. In the end it must have had no error, and have asked no other host."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and os.environ.get("CI") != "true":
        pytest.skip("needs Chromium")
    expect.set_options(timeout=30_000)
    flags = [f"--disable-{name}" for name in _FLAGS.split()]
    with sync_playwright() as playwright:
        program = playwright.chromium.launch(executable_path=chromium, args=flags)
        try:
            page = program.new_page(**settings)
            errors, asked = [], set()
            page.on("pageerror", errors.append)
            page.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
            page.on("request", lambda request: asked.add(urlsplit(request.url).netloc))
            page.goto(address)
            yield page
            assert errors == []
            assert asked <= {urlsplit(address).netloc}
        finally:
            program.close()


def downloaded(page, selector):
    with page.expect_download() as pending:
        page.locator(selector).click()
    return pending.value.path().read_bytes()


def beyond_the_edge(page):
    """The controls and cells that a user would have to scroll sideways to reach."""
    return page.evaluate(
        """[...document.querySelectorAll("a, button, input, select, td, pre, canvas")]
            .filter((each) => each.getBoundingClientRect().right > innerWidth)
            .map((each) => each.outerHTML)"""
    )
