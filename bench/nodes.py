"""Many nodes on one controller. `nodes.py WORK RUNNER` prints its figures, as JSON.

A stand-in speaks the agents' protocol over TLS, and runs nothing.
"""

import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import contextmanager
from functools import partial

import psutil
import released  # noqa: F401 (for its effect on the imports below)
from peers import timed
from pools import SEXTON
from services import command, queue, remote, service

from sexton.model.jobs import UNIT, Outcome
from sexton.model.nodes import AgentId, NodeInfo
from sexton.protocol import agent as ap
from sexton.protocol import client as cp
from sexton.wire import tls
from sexton.wire.connection import MessageStream
from sexton.wire.loop import Loop, Timer

SLOTS = 16
# A fifth of the default, so that a node which the controller neglects is lost within a run.
LEASE_S = 60
ONE_SLOT_NODES = 1000
# Machines would each do their half of a handshake, but stand-ins share one core. With no limit they
# would all time out on each other. This many still fill the line at the controller's port.
MAX_DIALLING = 600


class StandIn:
    """It connects, pings and gives up on a silent controller when an agent would.

    The job `true` ends at once, and `nap SECONDS` after about so long. Either is said to have taken
    a second, so that none is sent ahead. Others run until they are stopped.
    """

    dialling, waiting = set(), deque()

    def __init__(self, loop, name, slots, access, context):
        self.loop, self.access, self.context = loop, access, context
        self.info = NodeInfo(name, AgentId(name, 1, 1, (name, "", "")), slots * UNIT)
        self.held = {}
        self.timer = Timer(loop)
        self.pause_s = self.answered_at = 0.02
        self.dial()

    def dial(self):
        if len(self.dialling) >= MAX_DIALLING:
            self.waiting.append(self)
            return
        self.dialling.add(self)
        sock = socket.socket()
        sock.setblocking(False)
        sock.connect_ex(("127.0.0.1", self.access.port))
        self.loop.watch(sock.fileno(), None, partial(self.shake_hands, sock))
        self.timer.set(5, partial(self.shake_hands, sock))

    def shake_hands(self, sock):
        self.loop.watch(sock.fileno(), None)
        try:
            sock.getpeername()
        except OSError:
            self.connection = sock
            self.redial()
            return
        stream = partial(tls.TlsStream, self.loop, sock, self.context)
        self.connection = MessageStream(stream, "agent", self.greeted, lambda _: self.redial())
        self.timer.set(10, self.redial)

    def make_way(self):
        self.dialling.discard(self)
        if self.waiting and len(self.dialling) < MAX_DIALLING:
            self.waiting.popleft().dial()

    def redial(self):
        self.connection.close()
        self.make_way()
        self.pause_s = min(2 * self.pause_s, 5)
        self.timer.set(self.pause_s * random.uniform(0.5, 1), self.dial)

    def greeted(self, connection, _):
        connection.send([ap.Join(self.info, list(self.held)), *self.held.values()])
        self.make_way()
        self.pause_s, self.answered_at = 0.02, time.monotonic()
        self.timer.set(LEASE_S / 10, self.ping)
        return ap.ToAgent, self.receive, self.redial

    def ping(self):
        if time.monotonic() > self.answered_at + 0.4 * LEASE_S:
            self.redial()
        else:
            self.connection.send([ap.Ping(time.monotonic())])
            self.timer.set(LEASE_S / 10, self.ping)

    def receive(self, messages):
        replies = []
        for each in messages:
            if isinstance(each, ap.Assign | ap.StopAttempt):
                runs = isinstance(each, ap.Assign) and each.task.argv[0] != b"true"
                report = ap.Started(each.attempt) if runs else ap.Finished(each.attempt, Outcome(1))
                self.held[each.attempt] = report
                replies.append(report)
                if runs and each.task.argv[0] == b"nap":
                    nap_s = float(each.task.argv[1]) * random.uniform(0.5, 1.5)
                    Timer(self.loop).set(nap_s, partial(self.finish, each.attempt))
            elif isinstance(each, ap.Acknowledge):
                for attempt in each.attempts:
                    self.held.pop(attempt, None)
            elif isinstance(each, ap.Ping):
                self.answered_at = each.sent_at
            elif isinstance(each, ap.Leave):
                replies.append(ap.Left())
        if replies:
            self.connection.send(replies)

    def finish(self, attempt):
        self.held[attempt] = ap.Finished(attempt, Outcome(1))
        self.connection.send([self.held[attempt]])
        self.connection.stream.flush()  # alone, and not with those of the other stand-ins


def stand_in(shape):
    count, slots = map(int, shape.split("x"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    access, loop = tls.read_access(f"{os.environ['SEXTON_STATE']}/access.json"), Loop()
    trusted, directory = access.controller_certificate, tempfile.gettempdir()
    context = tls.context(access.agent, trusted, server=False, private_directory=directory)
    for number in range(count):
        StandIn(loop, f"n{number}", slots, access, context)
    loop.run()


def stand_in_commands(count, slots):
    return [[sys.executable, __file__, "stand_in", f"{count}x{slots}"]]


def until(condition):
    while not condition():
        time.sleep(0.25)


def jobs(state):
    return remote().ask(cp.Status())["jobs"][state]


def last_event():
    return remote().ask(cp.Status())["last_event"]


def have_joined(count, since=0):
    """Each join is an event. To ask for those costs the controller less than a list of nodes."""
    if last_event() < since + count:
        return False
    return sum(node["connected"] for node in remote().ask(cp.ListNodes())) == count


def cpu_s(process):
    return sum(process.cpu_times()[:2])


@contextmanager
def cluster(count, commands):
    """Gives the controller's process, and by how much each node has made it grow."""
    with service("-j0", "--listen", "127.0.0.1:0", f"--lease={LEASE_S}") as controller:
        before = controller.memory_info().rss
        agents = [subprocess.Popen(argv, stderr=subprocess.DEVNULL) for argv in commands()]
        try:
            until(lambda: have_joined(count))
            yield controller, (controller.memory_info().rss - before) / count
        finally:
            subprocess.run([SEXTON, "down"], capture_output=True)
            for agent in agents:
                agent.terminate()
            for agent in agents:
                agent.wait()


def measure(count, slots, commands):
    with cluster(count, commands) as (controller, memory):
        cpu = cpu_s(controller)
        queue(total := count * max(slots, 10))
        until(lambda: jobs("done") == total)
        cpu = (cpu_s(controller) - cpu) / total
        queue(count * slots, (b"sleep", b"600"))
        until(lambda: jobs("running") == count * slots)
        since = last_event()
        controller.kill()
        until(lambda: not controller.is_running() or controller.status() == psutil.STATUS_ZOMBIE)
        reconnect = timed(lambda: (command("up"), until(lambda: have_joined(count, since))))
        assert (jobs("running"), jobs("failed")) == (count * slots, 0), "a node was falsely lost"
        cancel = timed(lambda: command("cancel", "--all"))
        assert jobs("cancelled") == count * slots
        with open(f"{os.environ['SEXTON_STATE']}/service.log") as log:
            assert ": lost: " not in log.read(), "a node was falsely lost"
    return {"cpu": cpu * 1e6, "memory": memory / 1024, "reconnect": reconnect, "cancel": cancel}


def stand_ins(runner):
    count = int(runner.replace(",", ""))
    return measure(count, SLOTS, partial(stand_in_commands, count, SLOTS))


def agents(runner):
    def commands():
        access = f"{os.environ['SEXTON_STATE']}/access.json"
        return [[SEXTON, "agent", "-j1", "--access", access, f"--name=n{n}"] for n in range(count)]

    count = int(runner)
    return measure(count, 1, commands)


def ends(_):
    """Each start and each end is reported alone: of 2,000 jobs a second, and of all it can take."""

    def run(total, nap_s):
        """The rate, and the controller's CPU time for each job, submitting included."""
        done, cpu, began = jobs("done"), cpu_s(controller), time.perf_counter()
        queue(total, (b"nap", b"%f" % nap_s))
        until(lambda: jobs("done") == done + total)
        return total / (time.perf_counter() - began), (cpu_s(controller) - cpu) / total

    count = ONE_SLOT_NODES
    with cluster(count, partial(stand_in_commands, count, 1)) as (controller, _):
        return {"cpu": 1e6 * run(10_000, count / 2000)[1], "rate": run(30_000, 0.05)[0]}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
