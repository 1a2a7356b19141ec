"""Work for a service. `services.py WORK RUNNER` prints its figures, as JSON."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager

import psutil
from peers import WORKERS, state_directory, timed, warm
from pools import SEXTON, rate

import sexton
from sexton.client.blocking import BlockingClient
from sexton.client.serialize.context import ContextCache
from sexton.model.jobs import Options
from sexton.model.tasks import Command
from sexton.protocol import client as cp
from sexton.store.state_dir import StateDirectory


def command(*words):
    return subprocess.run([SEXTON, *words], check=True, capture_output=True).stdout


@contextmanager
def service(*flags):
    with state_directory() as state:
        os.environ["SEXTON_STATE"] = state
        try:
            yield psutil.Process(json.loads(command("up", "--json", *flags))["controller"]["pid"])
        finally:
            subprocess.run([SEXTON, "down", "--timeout", "0"], capture_output=True)


def remote():
    return BlockingClient(StateDirectory(None))


def queue(count, argv=(b"true",)):
    link, context = remote(), ContextCache().now()
    for at in range(0, count, 1000):
        words = ([*argv, b"%d" % each] for each in range(at, min(at + 1000, count)))
        link.submit(context, [cp.Submit(Command(w), Options(), "true") for w in words])


def median_time(function, count):
    return statistics.median(timed(function) for _ in range(count))


def finish(count):
    with sexton.connect() as pool:
        for _ in pool.map(abs, range(count), buffersize=5000):
            pass


def listing(runner):
    if runner != "sexton":
        bare = [sys.executable, "-c", "pass"]
        return {"time": 1000 * median_time(lambda: subprocess.run(bare, check=True), 9)}
    with service(f"-j{WORKERS}") as controller:
        finish(20)
        took = median_time(lambda: command("list"), 9)
        everyone = [controller, *controller.children(recursive=True)]
        before = sum(sum(each.cpu_times()[:2]) for each in everyone)
        time.sleep(3)
        idle = sum(sum(each.cpu_times()[:2]) for each in everyone) - before
    return {"time": 1000 * took, "idle": 100 * idle / 3}


def long_queue(runner):
    count = {"1,000,000": 1_000_000, "100,000": 100_000, "none": 0}[runner]
    with service("-j0") as controller:
        queue(1000)
        before = controller.memory_info().rss
        queue(count)
        each = (controller.memory_info().rss - before) / max(count, 1)
        submit = median_time(lambda: command("submit", "--", "true"), 7)
        status = median_time(lambda: command("status"), 7)
    return {"memory": each, "submit": submit * 1000, "status": status * 1000}


def history(runner):
    """A restart and an audit, with many or few finished jobs."""
    with service(f"-j{WORKERS}") as controller, sexton.connect() as pool:
        finish(int(runner.replace(",", "")))
        audit = threading.Thread(target=command, args=["audit"])
        warm(pool)
        audit.start()
        waits = []
        while audit.is_alive():
            waits.append(timed(lambda: pool.submit(abs, 0).result()))
        controller.send_signal(signal.SIGKILL)
        while controller.is_running() and controller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        return {"restart": timed(lambda: command("up")), "audit": 1000 * max(waits)}


@contextmanager
def page():
    """Gives a function that fetches routes of `sexton web`, as the page does."""
    with subprocess.Popen([SEXTON, "web"], stdout=subprocess.PIPE, text=True) as server:
        base, _, token = server.stdout.readline().strip().partition("/?")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def fetch(*routes):
            addresses = (f"{base}{route}{'&' if '?' in route else '?'}{token}" for route in routes)
            return [direct.open(address).read() for address in addresses]

        try:
            yield fetch
        finally:
            server.terminate()


def views(runner):
    with service(f"-j{WORKERS}"), tempfile.TemporaryDirectory() as directory:
        finish(int(runner.replace(",", "")))
        command("report", f"{directory}/report.html")
        with page() as fetch:
            load = median_time(lambda: fetch("/", "/api/overview", "/api/timeline"), 5)
        return {"load": 1000 * load, "report": os.path.getsize(f"{directory}/report.html") / 1e6}


def watched(runner):
    """The server's share of the cost: the browser may well be on another machine."""

    def poll():
        while not done.wait(1) and runner == "page open":
            fetch("/api/overview", *(["/api/timeline"] * (int(time.time()) % 2)))

    with service(f"-j{WORKERS}"), page() as fetch, sexton.connect() as pool:
        fetch("/", "/api/overview", "/api/timeline")
        done = threading.Event()
        (poller := threading.Thread(target=poll)).start()
        figure = rate(warm(pool), 60_000, int)
        done.set()
        poller.join()
    return {"rate": figure}


def clients(runner):
    with service(f"-j{WORKERS}", "--listen", "127.0.0.1:0"):
        access = f"{os.environ['SEXTON_STATE']}/client.json" if runner == "remote" else None
        with sexton.connect(access=access) as pool:
            many = rate(warm(pool), 20_000, int)
            one = median_time(lambda: pool.submit(int).result(), 500)
            data = os.urandom(100_000_000)
            large = timed(lambda: pool.submit(bytes, data).result())
    return {"rate": many, "latency": 1000 * one, "large": large}


def placing(runner):
    """The core alone: jobs of 20 shapes, on 8 nodes of 16 CPUs."""
    from sexton import core
    from sexton.core import events, records
    from sexton.model import jobs, nodes
    from sexton.protocol import agent as ap

    count, cluster, running = int(runner.replace(",", "")), core.ClusterState(), []
    for name in "abcdefgh":
        agent = nodes.AgentId(name, 1, 1, ("", "", ""))
        offer = nodes.NodeInfo(name, agent, 16 * jobs.UNIT, counts={"memory": 64 << 30})
        core.apply(cluster, events.NodeJoined(ap.Join(offer, []), None), 0)
    shapes = [Options(cpus=(1 + n % 5) * jobs.UNIT, memory=(1 + n // 5) << 30) for n in range(20)]
    submits = [cp.Submit(Command([b"true"]), shapes[n % 20]) for n in range(count)]
    core.apply(cluster, events.Submitted(1, 0, ContextCache().now(), submits), 0)
    began = time.perf_counter()
    while cluster.jobs:
        running += [each.message.attempt for each in core.apply(cluster, events.Place(), 0)]
        core.apply(cluster, ap.Finished(running.pop(0), jobs.Outcome(wall_s=60)), 0)
        records.mark_saved(cluster)
    return {"time": 1e6 * (time.perf_counter() - began) / count}


class Counted:
    pickled = 0

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        Counted.pickled += 1
        return self.data.__reduce_ex__(5)


def sharing(_):
    import numpy

    with sexton.Pool(0) as pool:
        pool.add_pilot("local", nodes=2, cpus=1)
        before = psutil.net_io_counters().bytes_sent
        shared = pool.share(Counted(numpy.ones(50_000_000 // 8)))
        nodes = set(pool.map(lambda data: data[0] and os.environ["SEXTON_NODE"], [shared] * 1000))
        sent = psutil.net_io_counters().bytes_sent - before
    return {"pickled": Counted.pickled, "crossings": sent / 50_000_000 / len(nodes)}


def large_global(_):
    global TABLE
    import numpy

    def look_up(row):
        return TABLE[row] and os.environ["SEXTON_NODE"]

    TABLE = numpy.ones(50_000_000 // 8)
    with sexton.Pool(0) as pool:
        pool.add_pilot("local", nodes=2, cpus=1)
        before, jobs = psutil.net_io_counters().bytes_sent, []
        took = timed(lambda: jobs.extend(pool.submit(look_up, row) for row in range(1000)))
        nodes = {job.result() for job in jobs}
        sent = psutil.net_io_counters().bytes_sent - before
    return {"crossings": sent / 50_000_000 / len(nodes), "submit": 1000 * took / len(jobs)}


def on_ray(runner):
    from peers import RayPool, ray_cluster

    def nothing():
        pass

    with ray_cluster() as ray:
        if runner == "Ray":
            rate(pool := RayPool(ray), 100, nothing)
            return {"rate": rate(pool, 4000, nothing)}
        with sexton.Pool(0) as pool:
            pool.add_pilot("ray", cpus=WORKERS, address=ray.get_runtime_context().gcs_address)
            return {"rate": rate(warm(pool), 20_000, nothing)}


def on_slurm(runner):
    """Both may use the test cluster's three nodes of two CPUs."""
    pilot = "--pilot slurm --pilot-nodes 3 --pilot-cpus 2 --range 1-1000 -- /bin/true {}"
    array = "sbatch --array=1-100 -o /dev/null --wrap /bin/true >/dev/null"
    count, script = 1000, f"'{SEXTON}' run {pilot}"
    if runner != "sexton":
        count, script = 100, f'{array}; while [ -n "$(squeue -h)" ]; do sleep 0.1; done'
    cluster = os.path.join(os.path.dirname(__file__), "../tests/bin/with-slurm")
    argv = [cluster, "bash", "-ec", f"TIMEFORMAT=%R; time {{ {script}; }}"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    return {"rate": count / float(done.stderr.split()[-1])}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
