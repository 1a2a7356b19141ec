"""Fake clients. They speak as `client.link` does, and ask for all kinds of job."""

from collections import deque

from sexton.model.jobs import UNIT, Final, Options
from sexton.model.tasks import Command
from sexton.protocol import client as cp
from simulator.clock import Party
from simulator.machines import CONTEXT


class Client:
    def __init__(self, world, inherited=()):
        """It looks up the `inherited` jobs, whose client died."""
        self.world = world
        self.owner = next(world.numbers)
        self.party = Party(world, f"client{self.owner}", self._on_death)
        self.end = None
        self.unaccepted = deque()
        self.known = list(inherited)
        self.open = dict.fromkeys(inherited, False)  # whether it submitted each
        self.questions = {}
        self.answer = None
        self._stops = []
        self._answered = 0
        self._newest = None
        self.party.run(self._dial)

    def _on_death(self):
        self.world.clients[self.world.clients.index(self)] = Client(self.world, self.known)

    def _lose(self):
        self.end = None
        self.party.later(self.world.random.uniform(0.01, 0.9), self._dial)

    def _dial(self):
        self.end = self.world.service.admit_client(self.party)
        if not self.end:
            self._lose()
            return
        self.end.receive, self.end.ended = self._receive, self._lose
        if self.unaccepted:
            self._newest = self._newest or 0
        since = self._newest if self.unaccepted else None
        messages = [cp.Hello(self.owner, self._answered, since)]
        for own in (True, False):
            messages.append(cp.Watch([job for job in self.open if self.open[job] == own], own))
        messages += [stop for stop in self._stops if self.open.keys() & stop.jobs]
        self.questions = {
            n: q for n, q in self.questions.items() if not isinstance(q, cp.NEVER_RESENT)
        }
        messages += [cp.UseContext(CONTEXT), *self.unaccepted]
        self._send(messages + [cp.Request(*each) for each in self.questions.items()])

    def _send(self, messages):
        cut = self.world.random.randint(0, len(messages))
        for part in (messages[:cut], messages[cut:]):
            if part and self.end:
                self.end.send(part)

    def _receive(self, messages):
        for message in messages:
            if isinstance(message, cp.HelloAccepted) and self._newest is None:
                self._newest = message.last_job
            elif isinstance(message, cp.Accepted):
                for job in message.jobs:
                    self.world.check("accepted", self.unaccepted.popleft(), job)
                    self.known.append(job)
                    self.open[job] = True
                    self._newest = self._newest if job in message.found else job
                self._answered += len(message.jobs)
            elif isinstance(message, cp.Refused):
                self.world.note("submit refused", message.why)
                for _ in range(message.count):
                    self.world.check("refused", self.unaccepted.popleft())
                self._answered += message.count
            elif isinstance(message, Final):
                self.world.check("shown", message)
                self.open.pop(message.job, None)
            elif isinstance(message, cp.Response):
                self.answer = message
                self.world.check("answered", self.questions.pop(message.id), message)

    def submit(self):
        world, random = self.world, self.world.random
        short = world.chance(0.3)
        wall_s = 0.0005 if short else random.choice([0.05, 0.5, 2, 2, 16])
        options, submits = self._options(), []
        for _ in range(random.randint(4, 14) if short else random.randint(1, 3)):
            seconds = 1 if short and world.chance(0.05) else wall_s
            manner = b"flaky" if world.chance(0.25) else b"sound"
            task = Command([b"%d" % next(world.numbers), b"%g" % seconds, manner])
            if world.chance(0.1):
                task.input = ("1.input", 1 << 20)
            submits.append(cp.Submit(task, options))
        self.unaccepted += submits
        self._send(submits)

    def _options(self):
        """Always a need that the machines can meet."""
        world, choice = self.world, self.world.random.choice
        options = Options(cpus=choice([UNIT // 2, UNIT, UNIT, 2 * UNIT]), grace_s=1)
        machine = choice(world.machines)
        options.retries, options.reentrant = choice([0, 0, 0, 2]), world.chance(0.4)
        options.priority, options.timeout_s = choice([0, 0, 0, 1, -1]), choice([None] * 5 + [1])
        options.memory = choice([0, 0, 0, 400, 1000])
        if world.chance(0.15):
            options.key = f"key{choice(range(3))}"
        if self.known and world.chance(0.2):
            options.after = tuple({choice(self.known[-6:]) for _ in range(2)})
        if len(world.machines) > 1 and world.chance(0.25):
            options.nodes = world.random.randint(2, len(world.machines))
        elif world.chance(0.5):
            if machine.gpus and world.chance(0.5):
                options.gpus = choice([UNIT // 4, UNIT // 2, UNIT, machine.gpus * UNIT])
            if machine.counts["licence"] and world.chance(0.5):
                options.resources = (("licence", UNIT),)
            options.node = choice([None, None, machine.name])
        return options

    def _pick(self):
        return self.world.random.choice(list(self.open))

    def stop(self):
        if self.open:
            stop_mode = self.world.random.choice(["withdraw", "cancel", "kill"])
            self._stops.append(cp.Stop(stop_mode, [self._pick(), self._pick()]))
            self.world.check("asked_to_stop", self._stops[-1])
            self._send([self._stops[-1]])

    def signal(self):
        if self.open and self.end:
            job = self._pick()
            self.world.check("asked_to_signal", job)
            self.ask(cp.SignalJobs(cp.Selection([(job, job)]), 10))

    def operate(self):
        node = self.world.random.choice(self.world.machines).name
        questions = [cp.Drain(node, "repairs"), cp.KillHousekeeping(None, node), cp.ListNodes()]
        questions += [cp.Drain(node, None)] * 3 + [cp.Audit(False), cp.Audit(True), cp.Status()]
        self.ask(self.world.random.choice([*questions, cp.ListHousekeeping()]))

    def ask(self, question):
        number = next(self.world.numbers)
        self.questions[number] = question
        self._send([cp.Request(number, question)])
