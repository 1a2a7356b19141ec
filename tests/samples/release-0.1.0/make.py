"""Made `state`, with sexton 0.1.0 and joblib under Python 3.11. The sample is never made again.

    sudo python tests/samples/release-0.1.0/make.py

Jobs and pilots record their client's interpreter and import path. So this script runs again in
namespaces of its own, where all of that lies under /run, and a test can put its own there.

The service is killed with work in every stage. Its private keys are left out of the sample.
"""

import dataclasses
import functools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import joblib

import sexton
import sexton.joblib
from sexton.client import errors

STATE = Path("/run/state")
MAKING = Path("/run/making")  # while it exists, some jobs never end
PYTHON = "/run/base/bin/python3"
BOOT = "00000000-0000-0000-0000-000000000000"
LARGE = 40_000  # more than travels inside a message

FACTOR = 3
greeting = None


@dataclasses.dataclass
class Point:
    x: int
    y: int

    def norm(self):
        return abs(self.x) + abs(self.y)


class Refusal(Exception):
    pass


def scale(number):
    return number * FACTOR


def measure(point):
    return Point(scale(point.norm()), 0)


def refuse(why):
    raise Refusal(why)


def adder(amount):
    return lambda number: scale(number) + amount


def set_greeting(text, padding):
    global greeting
    greeting = f"{text} {len(padding)}"


def greet():
    return greeting


def report_and_return(report):
    report("half")
    return "reported"


def identity(value):
    return value


def throw(error):
    raise error


def look_up(job_id):
    return sexton.current_pool().job(job_id)


def parent(current_pool, count):
    here = current_pool().options(node="sample", name="child")
    return [job.result() for job in [here.submit(scale, number) for number in range(count)]]


def stalled_parent():
    here = sexton.current_pool().options(node="sample", name="child of stalled")
    return here.command(f"test -e {MAKING} && exec sleep 600; echo child").result().stdout


def in_joblib(backend):
    with joblib.parallel_config(backend=backend, n_jobs=2):
        return joblib.Parallel()(joblib.delayed(scale)(number) for number in range(3))


def when_told(value):
    until(Path("/run/go").exists)
    print("printed")
    return value


def until(condition):
    while not condition():
        time.sleep(0.01)


def command(*words):
    subprocess.run([sys.executable, "-m", "sexton", *words], check=True)


def every_name():
    hidden = ["CommandCrashed", "PicklingFailed", "NoSuchJob", "RemoteTraceback"]
    names = {name: getattr(sexton, name) for name in sexton.__all__}
    return names | {name: getattr(errors, name) for name in hidden}


def submit_calls(stage):
    """They are made twice: once to end, and once to stay in the queue."""
    pool = sexton.connect(STATE).options(node="sample")
    prepared = sexton.connect(STATE, initializer=set_greeting, initargs=["hello", "x" * LARGE])

    def named(name, view=pool, **options):
        return view.options(name=f"{stage} {name}", node="sample", **options)

    with joblib.parallel_config(backend="sexton") as config:
        backend = config["backend"]
    crash = errors.CommandCrashed(-9, ["sim"], b"out", b"err")
    named("function").submit(scale, 14)
    named("function again").submit(scale, number=5)
    named("closure").submit(adder(1), 2)
    named("partial").submit(functools.partial(divmod, 7), 2)
    named("class").submit(measure, Point(3, -4))
    named("own exception").submit(refuse, "no")
    named("initializer", prepared).submit(greet)
    named("shared").submit(len, pool.share(list(range(1000))))
    named("large").submit(bytes.upper, b"x" * LARGE)
    named("buffer").submit(bytes, pickle.PickleBuffer(bytearray(b"y" * LARGE)))
    named("report").submit(report_and_return, sexton.report)
    named("names").submit(identity, every_name())
    named("crash").submit(throw, crash)
    named("no such job").submit(look_up, 10**9)
    named("unpicklable").submit(threading.Lock)
    named("backend").submit(identity, backend)
    named("joblib").submit(in_joblib, backend)
    named("parent").submit(parent, sexton.current_pool, 2)
    named("input").command("wc -c", input=b"z" * LARGE)
    chunks = named("chunk", key=f"{stage}-map").map(scale, range(5), chunksize=2)
    for each in (pool, prepared):
        each.nodes()  # its answer follows those to the submits
    return pool, prepared, chunks


def pilots(pool):
    """Ends with two automatic requests, a pilot that runs, and two that have ended."""
    pool.add_pilot("local", cpus=1, resources={"near": 1}, auto=True, idle=1)
    pool.options(name="on a pilot", resources={"near": 1}).submit(scale, 2).result()
    until(lambda: pool.pilots()[1].state == "done")
    brief = pool.add_pilot("local", cpus=1, time=2)
    until(lambda: brief.state == "done")
    running = pool.add_pilot("local", cpus=1, nodes=2, setup="export WORD=set")
    until(lambda: sum(node["state"] == "up" for node in pool.nodes()) == 3)
    assert running.state == "running"
    pool.add_pilot(
        "local", cpus=1, resources={"far": 1}, auto=True, python=PYTHON, setup="export WORD=set"
    )


def fill():
    pool = sexton.connect(STATE)
    here = pool.options(node="sample")
    ended = submit_calls("ended")
    until(lambda: all(job.done() for job in pool.jobs()))
    pilots(pool)

    running = [
        here.options(name="stalled parent", reentrant=True).submit(stalled_parent),
        here.options(name="spooled call").submit(when_told, Point(1, 2)),
        here.options(name="spooled large").submit(when_told, "s" * LARGE),
        here.options(name="spooled command").command(
            "until test -e /run/go; do sleep 0.01; done; echo spooled; exit 3"
        ),
    ]
    until(lambda: sum(job.state == "running" for job in pool.jobs()) == len(running) + 1)

    # Housekeeping that fails drains the node, so what follows stays in the queue.
    here.options(name="dirty").command("touch /run/dirty").result()
    until(lambda: any(node["name"] == "sample" and node["reason"] for node in pool.nodes()))
    os.remove("/run/dirty")
    queued = submit_calls("queued")
    first = here.options(name="queued command").command("echo first")
    near = pool.options(name="queued near", after=[first], resources={"near": 1})
    near.submit(measure, Point(1, 1))
    far = pool.options(name="queued far", after=[first], resources={"far": 1})
    assert far.command('echo "$WORD"').id

    os.kill(json.loads((STATE / "lock").read_text())["pid"], signal.SIGSTOP)
    Path("/run/go").touch()
    log = STATE / "spools/sample/log"
    until(lambda: log.read_bytes().count(b"printed") == 2 and b"spooled" in log.read_bytes())
    return ended, queued


def make():
    os.chdir("/")
    MAKING.touch()
    command(
        *("up", "-j6", "--memory", "1G", "--gpus", "0", "--state", STATE),
        *("--housekeeping", "test ! -e /run/dirty"),
    )
    _held = fill()
    os.kill(-1, signal.SIGKILL)  # all others in this namespace
    left_out = shutil.ignore_patterns("keys.json", "ticket", "control", "*.reserve")
    shutil.rmtree("/run/sample/state", ignore_errors=True)
    shutil.copytree(STATE, "/run/sample/state", ignore=left_out)
    os._exit(0)


def move_under_run():
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    Path("/run/boot").write_text(f"{BOOT}\n")
    subprocess.run(["mount", "--bind", "/run/boot", "/proc/sys/kernel/random/boot_id"], check=True)
    subprocess.run(["hostname", "sample"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name, source in {
        "base": sys.base_prefix,
        "sexton/site-packages": Path(sexton.__file__).parents[1],
        "others/site-packages": sysconfig.get_path("purelib"),
        "sample": Path(__file__).resolve().parent,
    }.items():
        os.makedirs(f"/run/{name}")
        subprocess.run(["mount", "--bind", source, f"/run/{name}"], check=True)
    env = {"PATH": "/usr/bin:/bin", "TMPDIR": "/run", "HOME": "/run"}
    env["PYTHONPATH"] = "/run/sexton/site-packages:/run/others/site-packages"
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    os.execve(PYTHON, [PYTHON, "/run/sample/make.py"], env)


if __name__ == "__main__":
    if sys.executable == PYTHON:
        make()
    if os.getpid() == 1:
        move_under_run()
    spaces = ["--mount", "--pid", "--uts", "--net", "--fork", "--kill-child", "--mount-proc"]
    sys.exit(subprocess.call(["unshare", *spaces, sys.executable, __file__]))
