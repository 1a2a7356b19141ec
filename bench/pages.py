"""Work for the web page. `pages.py WORK RUNNER` prints its figures, as JSON."""

import json
import statistics
import sys
import threading

from groups import submit
from peers import timed
from services import command, median_time, page, service

import sexton


def table(runner):
    """Calls run one at a time meanwhile, to show whether the reading holds up dispatch."""
    count = int(runner.replace(",", ""))
    with service("-j1"), page() as fetch, sexton.connect() as pool:
        command("drain", pool.nodes()[0]["name"])
        submit(count)
        command("cancel", "--group", "sim")
        command("undrain", pool.nodes()[0]["name"])

        def ask(query=""):
            return json.loads(fetch(f"/api/table?group=sim{query}")[0])

        def call():
            return timed(lambda: pool.submit(int).result())

        def read():
            while ask()["reading"]:
                pass

        call()
        first = timed(ask)
        figures, calls = {"first": 1000 * first}, [call()]
        reader = threading.Thread(target=lambda: figures.update(whole=first + timed(read)))
        reader.start()
        while reader.is_alive():
            calls.append(call())
            reader.join(0.02)
        figures["search"] = 1000 * timed(lambda: ask("&q=777"))
        figures["sort"] = 1000 * timed(lambda: ask("&sort=-param:1"))
    return figures | {"call": 1000 * statistics.median(calls), "slowest": 1000 * max(calls)}


def log(runner):
    size = {"100 MB": 100_000_000, "100 kB": 100_000}[runner]
    with service("-j1"), page() as fetch:
        command("submit", "--", "sh", "-c", f"yes a line of the log | head -c {size}")
        command("wait", "1")
        return {
            "end": 1000 * median_time(lambda: fetch("/api/jobs/1/output/stdout?last=65536"), 21)
        }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
