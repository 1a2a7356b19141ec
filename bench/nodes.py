"""Many nodes on one controller. `nodes.py WORK COUNT` prints its figures, as JSON.

A stand-in speaks the agents' protocol over TLS, and runs nothing.
"""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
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

SLOTS = 64


class StandIn:
    """A job called `true` ends at once, as if it took a second. Others run until stopped."""

    def __init__(self, loop, name, access, context):
        self.loop, self.access, self.context = loop, access, context
        self.info = NodeInfo(name, AgentId(name, 1, 1, (name, "", "")), SLOTS * UNIT)
        self.held = {}
        self.timer = Timer(loop)
        self.dial()

    def dial(self):
        try:
            sock = socket.create_connection(("127.0.0.1", self.access.port))
        except OSError:
            self.redial()
            return
        stream = partial(tls.TlsStream, self.loop, sock, self.context)
        self.connection = MessageStream(stream, "agent", self.greeted, lambda _: self.redial())

    def redial(self):
        self.timer.set(0.5, self.dial)

    def greeted(self, connection, _):
        connection.send([ap.Join(self.info, list(self.held)), *self.held.values()])
        self.ping()
        return ap.ToAgent, self.receive, self.redial

    def ping(self):
        self.connection.send([ap.Ping(0)])
        self.timer.set(15, self.ping)

    def receive(self, messages):
        replies = []
        for each in messages:
            if isinstance(each, ap.Assign | ap.StopAttempt):
                runs = isinstance(each, ap.Assign) and each.task.argv[0] != b"true"
                report = ap.Started(each.attempt) if runs else ap.Finished(each.attempt, Outcome(1))
                self.held[each.attempt] = report
                replies.append(report)
            elif isinstance(each, ap.Acknowledge):
                for attempt in each.attempts:
                    self.held.pop(attempt, None)
            elif isinstance(each, ap.Leave):
                replies.append(ap.Left())
        if replies:
            self.connection.send(replies)


def stand_in(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    access, loop = tls.read_access(f"{os.environ['SEXTON_STATE']}/access.json"), Loop()
    trusted, directory = access.controller_certificate, tempfile.gettempdir()
    context = tls.context(access.agent, trusted, server=False, private_directory=directory)
    for number in range(int(count)):
        Timer(loop).set(number / 500, partial(StandIn, loop, f"n{number}", access, context))
    loop.run()


def until(condition):
    while not condition():
        time.sleep(0.25)


def measure(count, slots, commands):
    def connected():
        return sum(node["connected"] for node in remote().ask(cp.ListNodes())) == count

    def jobs(state):
        return remote().ask(cp.Status())["jobs"][state]

    with service("-j0", "--listen", "127.0.0.1:0") as controller:
        before = controller.memory_info().rss
        agents = [subprocess.Popen(argv, stderr=subprocess.DEVNULL) for argv in commands()]
        try:
            until(connected)
            memory = (controller.memory_info().rss - before) / count
            cpu = sum(controller.cpu_times()[:2])
            queue(total := count * min(slots * 10, SLOTS))
            until(lambda: jobs("done") == total)
            cpu = (sum(controller.cpu_times()[:2]) - cpu) / total
            queue(count * slots, (b"sleep", b"600"))
            until(lambda: jobs("running") == count * slots)
            controller.kill()
            until(
                lambda: not controller.is_running() or controller.status() == psutil.STATUS_ZOMBIE
            )
            reconnect = timed(lambda: (command("up"), until(connected)))
            assert (jobs("running"), jobs("failed")) == (count * slots, 0), (
                "a node was falsely lost"
            )
            cancel = timed(lambda: command("cancel", "--all"))
        finally:
            subprocess.run([SEXTON, "down"], capture_output=True)
            for agent in agents:
                agent.terminate()
            for agent in agents:
                agent.wait()
    return {"cpu": cpu * 1e6, "memory": memory / 1024, "reconnect": reconnect, "cancel": cancel}


def stand_ins(runner):
    count = runner.replace(",", "")
    return measure(int(count), SLOTS, lambda: [[sys.executable, __file__, "stand_in", count]])


def agents(runner):
    def commands():
        access = f"{os.environ['SEXTON_STATE']}/access.json"
        return [[SEXTON, "agent", "-j1", "--access", access, f"--name=n{n}"] for n in range(count)]

    count = int(runner)
    return measure(count, 1, commands)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
