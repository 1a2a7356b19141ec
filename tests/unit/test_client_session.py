"""The client's protocol, as lists of messages. Handles are strings."""

import pytest

from sexton.client.session import ClientSession
from sexton.model.jobs import Final, Options, Outcome
from sexton.model.tasks import Command
from sexton.protocol import client as cp
from sexton.wire.greetings import IN_DOUBT

OWNER = 42
HERE, THERE = "one context", "another"  # the session only compares them
A, B, C = (cp.Submit(Command([name.encode()]), Options(), name) for name in "abc")


@pytest.fixture
def session():
    """Connected to a controller whose last job is 10."""
    session = ClientSession(OWNER)
    assert resumed(session) == [cp.Hello(OWNER, 0, None)]
    session.receive(cp.HelloAccepted(10))
    return session


def resumed(session):
    assert session.resume() == []
    return session.take_outgoing()


def submit(session, *submits, context=HERE):
    for each in submits:
        session.submit(each.name, context, each)
    return session.take_outgoing()


def final(job):
    return Final(job, "done", None, 1, Outcome())


def test_a_context_is_sent_when_it_changes_and_on_each_connection(session):
    assert submit(session, A, B) == [cp.UseContext(HERE), A, B]
    assert submit(session, C, context=THERE) == [cp.UseContext(THERE), C]
    assert resumed(session)[1:] == [cp.UseContext(HERE), A, B, cp.UseContext(THERE), C]
    session.receive(cp.Refused(3, "the disk is full"))
    resumed(session)
    assert submit(session, A, context=THERE) == [cp.UseContext(THERE), A]


def test_submits_are_answered_in_order_and_news_finds_its_handle(session):
    submit(session, A, B, C)
    assert session.receive(cp.Refused(1, "no")) == ["a"]
    assert session.receive(cp.Accepted([11, 12])) == ["b", "c"]
    assert session.receive(cp.Changed(12, "running")) == ["c"]
    assert session.receive(cp.Progressed(11, b"")) == ["b"]
    assert [session.receive(final(12)) for _ in range(2)] == [["c"], []]


def test_a_new_connection_watches_what_was_accepted_and_repeats_the_rest(session):
    submit(session, A, B, C)
    session.receive(cp.Refused(1, "no"))
    session.receive(cp.Accepted([15]))
    assert resumed(session) == [
        cp.Hello(OWNER, 2, 15),
        cp.Watch([15], True),
        cp.UseContext(HERE),
        C,
    ]
    session.receive(cp.Accepted([16]))
    session.receive(final(15))
    assert resumed(session) == [cp.Hello(OWNER, 3, None), cp.Watch([16], True)]


def test_a_later_greeting_does_not_raise_since_past_unanswered_submits(session):
    submit(session, A)
    assert resumed(session)[0].since == 10
    session.receive(cp.HelloAccepted(11))  # job 11 may be A
    assert resumed(session)[0].since == 10


def test_nor_does_it_when_the_first_greeting_was_lost():
    session = ClientSession(OWNER)
    resumed(session)
    submit(session, A)
    assert resumed(session)[0].since == 0
    session.receive(cp.HelloAccepted(1))
    assert resumed(session)[0].since == 0


def test_a_job_found_by_its_key_is_no_bound_and_may_have_several_handles(session):
    submit(session, A, B, C)
    assert session.receive(cp.Accepted([99, 99], found=(99,))) == ["a", "b"]
    assert resumed(session)[:2] == [cp.Hello(OWNER, 2, 10), cp.Watch([99], True)]
    assert session.receive(final(99)) == ["a", "b"]


def test_jobs_that_were_looked_up_are_watched_as_another_clients(session):
    session.watch(dict.fromkeys(range(1500), "handle"))
    watches = [cp.Watch(list(range(1000))), cp.Watch(list(range(1000, 1500)))]
    assert session.take_outgoing() == watches == resumed(session)[1:]
    assert session.receive(final(7)) == ["handle"]
    assert 7 not in resumed(session)[1].jobs


def test_stops_stand_in_their_order_until_the_job_ends(session):
    submit(session, A, B)
    session.receive(cp.Accepted([11, 12]))
    for mode, jobs in [("cancel", [11, 12, 5]), ("kill", [11]), ("cancel", [11])]:
        session.send(cp.Stop(mode, jobs))
    session.receive(final(12))
    assert resumed(session)[2:] == [cp.Stop("cancel", [11]), cp.Stop("kill", [11])]
    session.receive(final(11))
    assert resumed(session)[1:] == []


def test_orders_for_everything_follow_the_submits_that_they_are_to_stop(session):
    orders = [cp.Stop("cancel"), cp.StopPilot("kill", 1), cp.Quit(False), cp.Quit(True)]
    submit(session, A)
    for message in [cp.RestartWorkers(), *orders, *orders]:
        session.send(message)
    assert resumed(session)[1:] == [cp.UseContext(HERE), A, *orders]


def test_a_request_is_repeated_until_it_is_answered_or_dropped(session):
    answered, dropped, waiting = requests = [session.new_request(cp.Status()) for _ in range(3)]
    for request in requests:
        session.send(request)
    assert resumed(session)[1:] == requests
    session.receive(cp.Response(answered.id, {}))
    session.drop_request(dropped)
    assert resumed(session)[1:] == [waiting]


def test_a_request_that_may_have_been_carried_out_fails_instead(session):
    session.send(request := session.new_request(cp.RetryJobs(cp.Selection())))
    assert session.resume() == [cp.Response(request.id, None, IN_DOUBT)]
    assert session.take_outgoing() == resumed(session) == [cp.Hello(OWNER, 0, None)]


def test_a_subscription_goes_on_after_the_last_event(session):
    session.send(cp.Subscribe(0))
    assert resumed(session)[1:] == [cp.Subscribe(0)]
    session.events_begin_after(30)
    assert resumed(session)[1:] == [cp.Subscribe(30)]
    session.receive(cp.EventBatch([{"seq": 31}, {"seq": 32}]))
    session.send(cp.Subscribe(0))  # a second reader
    session.events_begin_after(40)
    assert resumed(session)[1:] == [cp.Subscribe(32)]


@pytest.mark.parametrize("lending", [True, False])
def test_only_the_last_word_on_lending_is_repeated(session, lending):
    session.send(cp.Lend(not lending))
    session.send(cp.Lend(lending))
    assert resumed(session)[1:] == [cp.Lend(lending)]


def test_it_is_stalled_when_nothing_runs_but_what_is_stuck(session):
    submit(session, A, B)
    session.receive(cp.Accepted([11, 12]))
    for message, is_stalled in [
        (cp.Changed(11, "running"), False),
        (cp.Changed(12, "stuck", (123,)), False),
        (cp.Changed(11, "queued"), True),
        (final(12), False),
        (cp.Stalled("waits for a drained node"), True),
        (cp.Stalled(""), False),
    ]:
        session.receive(message)
        assert session.is_stalled() == is_stalled, message


def test_a_notice_of_shutdown_is_that_of_one_controller(session):
    session.receive(cp.ShuttingDown("job 3 is stuck"))
    assert session.shutting_down.unfinished == "job 3 is stuck"
    resumed(session)
    assert session.shutting_down is None


def test_a_client_that_wants_only_ids_remembers_no_job():
    session = ClientSession(OWNER, follows_jobs=False)
    submit(session, A)
    assert session.receive(cp.Accepted([1])) == ["a"]
    assert resumed(session) == [cp.Hello(OWNER, 1, None)]


def test_closing_returns_each_handle_that_got_no_end_once(session):
    submit(session, A, B, C)
    session.receive(cp.Accepted([11, 12]))
    session.watch({11: "also a", 3: "another's"})
    session.receive(final(12))
    assert sorted(session.close()) == ["a", "also a", "another's", "c"]
    assert session.close() == []


def test_a_submit_names_earlier_ones_by_their_places_until_it_knows_their_ids(session):
    ids = {"a": 11, "b": 0}
    later = cp.Submit(Command([b"d"]), Options(after=(3,)))
    submit(session, A, B, C)
    session.submit_after("d", HERE, later, [A.name, B.name, C.name], ids.__getitem__)
    assert session.take_outgoing() == [cp.Submit(later.task, Options(after=(3,)), "", (3, 2, 1))]
    session.receive(cp.Accepted([11]))
    session.receive(cp.Refused(1, "no"))
    assert resumed(session)[-2:] == [C, cp.Submit(later.task, Options(after=(0, 3, 11)), "", (1,))]
