"""When the controller lets a turn last longer, so that the ends of jobs share a commit."""

from collections import Counter
from types import SimpleNamespace

import pytest
from support.core_driver import Driver

from sexton.controller.gathering import Gatherer, turn_s

COMMIT_S = 0.0005


class Clock:
    """In place of the loop."""

    def __init__(self):
        self.now, self.stretches = 0.0, []
        self.stretch = self.stretches.append

    def time(self):
        return self.now


def stretches(driver, *, gap_s=0.001, may_pause=True, before_each=lambda: None):
    """Over 200 commits of one end each."""
    clock, journal = Clock(), SimpleNamespace(ended=Counter())
    gatherer = Gatherer(clock, driver.cluster, journal)
    for _ in range(200):
        before_each()
        clock.now += gap_s
        journal.ended["done"] += 1
        gatherer.on_commit(clock.now - COMMIT_S, may_pause=may_pause)
    return clock.stretches


def busy(slots, free=0):
    driver = Driver()
    driver.join("a", cpus=slots + free)
    driver.submit(slots)
    return driver


def test_a_turn_follows_the_cost_of_a_commit_and_the_length_of_a_job_up_to_a_bound():
    assert turn_s(0.0001, 0.001, 1000) == pytest.approx(0.003)
    assert turn_s(0.001, 0.001, 50) == pytest.approx(0.005)
    assert turn_s(1, 0.001, 1000) == 0.01
    assert turn_s(0.00001, 0.001, 1000) == 0


def test_frequent_ends_of_many_slots_are_gathered():
    assert stretches(busy(500))[-100:] == [0.01] * 100


def test_rare_ends_and_those_of_few_slots_are_not():
    assert stretches(busy(500), gap_s=0.02) == stretches(busy(8, free=500)) == []


def test_an_operation_with_steps_to_take_is_not_held_up():
    assert stretches(busy(500), may_pause=False) == []


def test_lone_calls_beside_long_jobs_never_wait():
    driver = busy(500, free=1)
    assert stretches(driver, before_each=lambda: driver.finish(driver.submit())) == []


def test_submits_that_only_lengthen_the_queue_do_not_stop_the_gathering():
    driver = busy(500)
    assert stretches(driver, before_each=driver.submit)
