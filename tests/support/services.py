"""Drives a service and its agents through the command line."""

import csv
import io
import json
import shlex
import signal
import subprocess

from support import cli, procs


class Service:
    def __init__(self, state):
        self.state = state
        self.agents = []

    def ok(self, line, *more, **given):
        """Runs a command that must succeed, and returns its stdout as text."""
        done = cli.sexton(line, *more, **given)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def json(self, line):
        return json.loads(self.ok(f"{line} --json"))

    def up(self, flags="-j2 --name here"):
        """Returns the controller's pid."""
        return self.json(f"up {flags}")["controller"]["pid"]

    def submit(self, script, flags=""):
        """Submits one shell command, and returns its id."""
        return int(self.ok(f"submit {flags} -- sh -c {shlex.quote(script)}"))

    def job(self, job_id):
        return self.json(f"show {job_id}")

    def until(self, job_id, state):
        return procs.until(lambda: (job := self.job(job_id))["state"] == state and job)

    def ids(self, line):
        """The ids that `submit` or `retry` prints."""
        return list(map(int, self.ok(line).split()))

    def counts(self, name):
        """Of a group's jobs, for the states that have any."""
        (group,) = (each for each in self.json("groups") if each["name"] == name)
        return {state: count for state, count in group["jobs"].items() if count}

    def table(self, flags=""):
        return list(csv.DictReader(io.StringIO(self.ok(f"list --csv {flags}"))))

    def node(self, name):
        return next((node for node in self.json("nodes") if node["name"] == name), None)

    def events(self, job_id=""):
        return [json.loads(line) for line in self.ok(f"events {job_id} --json").splitlines()]

    def agent(self, name, flags="-j1", *, prefix=(), wait=True, **given):
        """Starts a remote agent. The service must have been started with --listen."""
        words = cli.words(f"agent --name {name} {flags} --access", self.state / "access.json")
        settings = {"stdin": subprocess.DEVNULL, "preexec_fn": cli.reset_signals} | given
        self.agents.append(agent := subprocess.Popen([*prefix, *words], **settings))
        if wait:
            procs.until(lambda: (self.node(name) or {}).get("pid") == agent.pid)
        return agent

    def end(self):
        for agent in self.agents:
            agent.send_signal(signal.SIGCONT)
        cli.sexton("down --timeout 0 --state", self.state)
        for agent in self.agents:
            agent.terminate()
        for agent in self.agents:
            agent.communicate(timeout=30)
