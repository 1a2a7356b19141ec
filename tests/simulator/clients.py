"""Clients that drive the real session over the simulated network, and ask for all kinds of job."""

from sexton.client.session import ClientSession
from sexton.model.groups import Numbers, encode_params
from sexton.model.jobs import UNIT, AfterGroup, Final, Options
from sexton.model.tasks import Call, CallRange, Command, count_of, may_form_range
from sexton.protocol import client as cp
from simulator.clock import Party
from simulator.machines import CONTEXT

MARK = "1" * 9


class Client:
    def __init__(self, world, inherited=()):
        """It looks up the `inherited` jobs, whose client died."""
        self.world = world
        owner = next(world.numbers)
        self.party = Party(world, f"client{owner}", self._on_death)
        self.end = None
        self.known = list(inherited)
        self.answer = None
        self._actors, self._ranges = [], []
        self._ids = {}  # of its submits, each of which is kept with it
        # What it waits for is counted apart from the session, which is under test.
        self.unanswered = []
        self.open = dict.fromkeys(inherited)
        self.questions = {}
        self._session = ClientSession(owner)  # a job's handle is its submit
        self._session.watch(self.open)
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
        for failed in self._session.resume():
            assert isinstance(self.questions.pop(failed.id), cp.NEVER_RESENT)
        self._flush()

    def _flush(self):
        messages = self._session.take_outgoing()
        cut = self.world.random.randint(0, len(messages))
        for part in (messages[:cut], messages[cut:]):
            if part and self.end:
                self.end.send(part)

    def _receive(self, messages):
        for message in messages:
            if isinstance(message, Final | cp.Changed) and message.count > 1:
                self._receive_range(message)
                continue
            handles = self._session.receive(message)
            if isinstance(message, cp.Accepted):
                for submit, job in zip(handles, message.jobs, strict=True):
                    assert submit is self.unanswered.pop(0)
                    self.world.check("accepted", submit, job)
                    self.known.append(job)
                    self._ids[id(submit)] = job, submit
                    self.open[job] = None
                    self._actors += [job] * submit.options.is_actor
                    if (count := count_of(submit.task)) > 1:
                        self.known += range(job + 1, job + count)
                        self.open |= dict.fromkeys(range(job, job + count))
                        self._ranges.append((job, count))
                    if submit.numbers:
                        rest = dict.fromkeys(range(job + 1, job + submit.numbers.count))
                        self.known += rest
                        self.open |= rest
                        self._session.watch(rest)
                self._flush()
            elif isinstance(message, cp.Refused):
                self.world.note("submit refused", message.why)
                for submit in handles:
                    assert submit is self.unanswered.pop(0)
                    self.world.check("refused", submit)
            elif isinstance(message, Final):
                self.world.check("shown", message)
                assert bool(handles) == (message.job in self.open), message
                self.open.pop(message.job, None)
            elif isinstance(message, cp.Response):
                self.answer = message
                self.world.check("answered", self.questions.pop(message.id), message)

    def _receive_range(self, message):
        singles, ended = self._session.receive_range(message)
        self._receive([message.of_job(each) for each in singles])
        for submit, places in ended:
            for job in (self._ids[id(submit)][0] + place for place in places):
                self.world.check("shown", message.of_job(job))
                del self.open[job]

    def call_many(self):
        """Like calls, as a map sends them or as a burst. A few are long, or may fail."""
        world, random = self.world, self.world.random
        if self._ranges and world.chance(0.2):
            first, count = random.choice(self._ranges[-2:])
            self.stop_jobs("withdraw", [first], count)
            return
        options = Options(grace_s=1, reentrant=world.chance(0.4), retries=random.choice([0, 0, 1]))
        if world.groups and world.chance(0.5):
            options.group = random.choice(list(world.groups))
            options.max_running, options.max_fails = world.groups[options.group]
        arguments = [
            b"%d %g %s "
            % (next(world.numbers), wall_s, b"flaky" if world.chance(0.1) else b"sound")
            for wall_s in random.choices([0.0001, 0.5], [20, 1], k=random.randint(2, 24))
        ]
        params = [encode_params({"1": str(at)}) for at in range(len(arguments))]
        if may_form_range(options, CONTEXT) and world.chance(0.5):
            submits = [cp.Submit(CallRange(b"f", arguments, params=params), options)]
        else:
            pairs = zip(arguments, params, strict=True)
            submits = [cp.Submit(Call(b"f", each), options, params=own) for each, own in pairs]
        for submit in submits:
            self.unanswered.append(submit)
            self._session.submit(submit, CONTEXT, submit)
        self._flush()

    def submit(self):
        world, random = self.world, self.world.random
        short = world.chance(0.3)
        wall_s = 0.0005 if short else random.choice([0.05, 0.5, 2, 2, 16])
        options = self._options()
        if world.groups and world.chance(0.6):
            self._join_group(options)
        is_range = options.group and not (options.key or options.after_each) and world.chance(0.3)
        count = random.randint(4, 14) if short else random.randint(1, 3)
        for number in range(1 if is_range else count):
            seconds = 1 if short and world.chance(0.05) else wall_s
            manner = b"flaky" if world.chance(0.25) else b"sound"
            task = Command([b"%d" % next(world.numbers), b"%g" % seconds, manner])
            if world.chance(0.1):
                task.input = ("1.input", 1 << 20)
            submit = cp.Submit(task, options, params=encode_params({"1": str(number)}))
            if is_range:
                task.argv[0] += f"-{MARK}".encode()
                task.input, submit.numbers = None, Numbers(0, count + 3, 0, MARK, "2" * 9)
            self.unanswered.append(submit)
            self._session.submit(submit, CONTEXT, submit)
        self._flush()

    def call(self):
        """On a warm worker, on an actor, to make one, or with other jobs as its arguments."""
        world, random, options = self.world, self.world.random, self._options()
        kind, wall_s = (
            random.choice(["warm", "warm", "method", "plain"]),
            random.choice([0.0005, 0.3]),
        )
        options.key = None
        if kind == "warm":
            gpus = UNIT * any(each.gpus for each in world.machines)
            options = Options(gpus=gpus, memory=random.choice([0, 600]), grace_s=1, keep_warm=True)
            options = self._with_seats_and_cores(options)
        elif kind == "method" and self._actors and world.chance(0.8):
            options = Options(actor=self._actors[-1], grace_s=1, ends_actor=world.chance(0.1))
        elif kind == "method":
            options.is_actor, options.nodes, options.timeout_s = True, 1, None
        for _ in range(1 if options.is_actor or options.ends_actor else random.randint(1, 8)):
            manner = b"flaky" if world.chance(0.15) else b"sound"
            call = Call(b"%d %g %s" % (next(world.numbers), wall_s, manner), b"")
            submit = cp.Submit(call, options)
            handles = [*self.known[-3:], *self.unanswered[-2:]]
            earlier = [random.choice(handles)] if handles and world.chance(0.25) else []
            self.unanswered.append(submit)
            if earlier:
                call.jobs = (0,)
                self._session.submit_after(submit, CONTEXT, submit, earlier, self._id_of)
            else:
                self._session.submit(submit, CONTEXT, submit)
        self._flush()

    def _id_of(self, handle):
        return handle if type(handle) is int else self._ids.get(id(handle), (0,))[0]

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
            options.launch = choice([None, "once"])
        elif world.chance(0.5):
            if machine.gpus and world.chance(0.5):
                options.gpus = choice([UNIT // 4, UNIT // 2, UNIT, machine.gpus * UNIT])
            if machine.counts["licence"] and world.chance(0.5):
                options.resources = (("licence", UNIT),)
            options.node = choice([None, None, machine.name])
        return self._with_seats_and_cores(options)

    def _with_seats_and_cores(self, options):
        if self.world.chance(0.15):
            options.resources += (("seat", self.world.random.choice([UNIT, UNIT, 2 * UNIT])),)
        options.pin = self.world.chance(0.1)
        return options

    def _join_group(self, options):
        world, choice = self.world, self.world.random.choice
        names = list(world.groups)
        options.group = choice(names)
        options.max_running, options.max_fails = world.groups[options.group]
        if world.chance(0.3):
            options.after_groups = (AfterGroup(choice(names), 0, world.chance(0.6)),)
        if world.chance(0.15):
            options.after_each = choice(names)
        if self.known and world.chance(0.15):
            options.after_any = (choice(self.known[-6:]),)
        if options.timeout_s and world.chance(0.5):
            options.next_timeout_s = (1.5, 3)

    def _selection(self):
        world, random = self.world, self.world.random
        where = [("1", str(random.randint(0, 3)))] if world.chance(0.3) else []
        return cp.Selection(group=random.choice(list(world.groups)), where=where)

    def retry(self):
        if self.world.groups and self.end:
            selection = self._selection() if self.world.chance(0.7) else cp.Selection()
            selection.states = ["failed", "cancelled"][: self.world.random.randint(1, 2)]
            self.ask(cp.RetryJobs(selection))

    def stop_group(self):
        if self.world.groups and self.world.chance(0.5):
            query = cp.AwaitJobs(
                self._selection(), self.world.random.choice(["cancel", "kill"]), True
            )
            self.world.check("asked_to_stop_group", query)
            self.ask(query)

    def _pick(self):
        return self.world.random.choice(list(self.open))

    def stop(self):
        if self.open:
            stop_mode = self.world.random.choice(["withdraw", "cancel", "kill"])
            self.stop_jobs(stop_mode, [self._pick(), self._pick()])

    def stop_jobs(self, stop_mode, jobs, count=1):
        stop = cp.Stop(stop_mode, jobs, count)
        self.world.check("asked_to_stop", stop)
        self._session.send(stop)
        self._flush()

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
        request = self._session.new_request(question)
        self.questions[request.id] = question
        self._session.send(request)
        self._flush()
