"""Leases, on both kinds of store."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from orchestrator.driver.launch import local_plan
from orchestrator.driver.saving import save_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.connection import locate
from orchestrator.store.schema import exclusive_transaction, migrate
from orchestrator.store.writer import JobUpdate, Writer, open_for_writing
from orchestrator.suite.loading import load_suite
from tests.servers import until
from tests.suites import rows_of, write_suite
from workers.spec.events import CurvePoint, Finished, Started


@pytest.fixture
def plan(tmp_path):
    file = load_suite(write_suite(tmp_path, variants="[mha]", seeds=list(range(40))))
    return local_plan(file, resolve_entries(file))


@pytest.fixture
def db(new_store, plan):
    migrate(store := locate(db := new_store()))
    with exclusive_transaction(store) as connection:
        save_plan(connection, plan)
    return db


@pytest.fixture
def writer(db, monkeypatch):
    """Makes writers that renew their leases and sweep only when told to."""
    with ExitStack() as stack:

        def make(lease_seconds):
            monkeypatch.setenv("QKVBENCH_LEASE_SECONDS", str(lease_seconds))
            stack.callback((made := Writer(locate(db))).disconnect)
            return made

        yield make


def ending(job, attempt, loss):
    events = [Started("cpu", "any", {}), CurvePoint(1, loss, 1, 1), Finished("diverged")]
    return JobUpdate(job, attempt, events=events)


def test_drivers_that_start_together_make_one_plan_and_share_out_its_jobs(new_store, plan):
    db = new_store()

    def drive(_):
        with open_for_writing(db) as store:
            with exclusive_transaction(store.store) as connection:
                save_plan(connection, plan)
            won = [(job, n) for job in sorted(plan.job_ids) if (n := store.claim(job))]
            assert store.record([ending(job, n, 1.0) for job, n in won]) == []
            return won

    with ThreadPoolExecutor(3) as pool:
        claims = [claim for won in pool.map(drive, range(3)) for claim in won]
    assert sorted(claims) == [(job, 1) for job in sorted(plan.job_ids)]
    assert rows_of(db, "SELECT COUNT(*) FROM plans") == [1]


def test_a_lease_that_ran_out_is_taken_over_and_the_late_result_is_refused(db, plan, writer):
    job, slow, next_one = min(plan.job_ids), writer(0.01), writer(1)
    assert slow.claim(job) == 1
    assert until(lambda: next_one.sweep() or next_one.claim(job)) == 2
    slow.renew()
    assert slow.claim(job) is None
    late = ending(job, 1, loss=1.0)
    assert slow.record([late]) == [late]
    assert next_one.record([ending(job, 2, loss=2.0)]) == []
    assert slow.record([late]) == [late]
    slow.release()
    assert rows_of(db, "SELECT loss FROM curve_points") == [2.0]
    assert rows_of(db, f"SELECT status FROM jobs WHERE id = '{job}'") == ["diverged"]


def test_a_first_sweep_cancels_only_the_jobs_of_a_driver_whose_process_is_gone(db, plan, writer):
    live, expired, killed = sorted(plan.job_ids)[:3]
    writer(600).claim(live), writer(-1).claim(expired)
    with subprocess.Popen(["true"]) as process:
        pass
    with patch("os.getpid", return_value=process.pid):
        dead = writer(-1)
    dead.claim(killed)
    writer(600).sweep()
    found = rows_of(db, "SELECT status FROM jobs WHERE attempt = 1 ORDER BY id")
    assert found == ["running", "running", "cancelled"]


def test_an_outage_longer_than_the_lease_gives_no_job_to_another_driver(db, plan, writer):
    """The second driver reaches the store first, both one that waited and one that is new."""
    job, owner, waiting = min(plan.job_ids), writer(0.5), writer(0.5)
    attempt = owner.claim(job)
    waiting.sweep()
    time.sleep(0.7)  # nobody reaches the store
    for other in (waiting, writer(0.5)):
        other.sweep()
        assert (other.look([job]), other.claim(job)) == ({}, None)
    assert rows_of(db, f"SELECT status FROM jobs WHERE id = '{job}'") == ["running"]
    assert owner.record([ending(job, attempt, loss=1.0)]) == []


def test_a_driver_takes_over_from_a_silent_one_without_being_asked_to_sweep(db, plan, writer):
    writer(1).claim(job := min(plan.job_ids))
    with open_for_writing(db) as store:
        assert until(lambda: store.claim(job)) == 2


def test_running_time_adds_up_over_attempts_and_starts_anew_when_reopened(db, plan, writer):
    job, first, second = min(plan.job_ids), writer(600), writer(600)
    state = f"SELECT seconds, progress FROM jobs WHERE id = '{job}'"
    update = JobUpdate(job, first.claim(job), progress=0.5, seconds=7.0)
    first.record([update]), first.record([update])  # as when a commit's answer is lost
    first.release()
    attempt = second.claim(job)
    assert rows_of(db, state) == [(7.0, None)]
    second.record([JobUpdate(job, attempt, 0.9, [Finished("failed")], seconds=4.0)])
    assert rows_of(db, state) == [(11.0, 0.9)]
    second.reopen([job], ["failed"])
    assert rows_of(db, state) == [(None, None)]
    second.record([JobUpdate(job, second.claim(job), seconds=2.0)])
    assert rows_of(db, state) == [(2.0, None)]


def test_a_living_driver_renews_its_leases(db, plan, monkeypatch):
    monkeypatch.setenv("QKVBENCH_LEASE_SECONDS", "0.3")
    with open_for_writing(db) as store:
        store.claim(min(plan.job_ids))
        (first,) = rows_of(db, latest := "SELECT MAX(lease_until) FROM jobs")
        assert until(lambda: rows_of(db, latest)[0] > first)
    assert rows_of(db, latest) == [None]


def test_any_error_text_can_be_stored_and_loses_its_colours(db, plan, writer):
    store, job = writer(600), min(plan.job_ids)
    error = "\x1b[1;38;5;36ma\x1b[39m\0\x1b]8;;file:///x\x1b\\b\x1b]8;;\x07\ud800\x1b[K"
    store.record([JobUpdate(job, store.claim(job), events=[Finished("failed", error=error)])])
    assert rows_of(db, "SELECT error FROM jobs WHERE attempt = 1") == ["a\\0b\\ud800"]
