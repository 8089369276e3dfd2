"""Which stop ends which run, and which run owns which time."""

import itertools

import pytest

from buslake.neutron.records import StartRecord, StopRecord
from buslake.neutron.runs import LONGEST_OPEN_NS, resolve, windows
from buslake.neutron.tables import LAST_TIME_NS


def start(name, at, job="", stop=None):
    return StartRecord(name=name, job_id=job, start_ns=at, stop_ns=stop, sent_ns=at, grace_ns=5)


def stop(name, at, job="", sent=None):
    return StopRecord(name, job, at, at if sent is None else sent)


def runs_of(starts, stops):
    return resolve({repr(entry): entry for entry in starts}, stops)


@pytest.mark.parametrize(
    ("starts", "stops", "expected"),
    [
        ([start("a", 10, "j1"), start("a", 20, "j2")], [stop("a", 30, "j1")], [30, None]),
        ([start("a", 10, "j1")], [stop("a", 30, "j2")], [None]),
        ([start("a", 10, "j1")], [stop("a", 30)], [30]),
        ([start("a", 10)], [stop("a", 30, "j1")], [30]),
        ([start("a", 10)], [stop("b", 30)], [None]),
        ([start("a", 10), start("b", 20)], [stop("", 30)], [None, 30]),
        ([start("a", 10), start("a", 20)], [stop("a", 20), stop("a", 40)], [20, 40]),
        ([start("a", 10)], [stop("a", 5)], [None]),
        ([start("a", 10, "j1")], [stop("", 5, "j1")], [10]),
        ([start("a", 10, stop=50)], [stop("a", 30)], [30]),
        ([start("a", 10, stop=50)], [stop("a", 70, sent=40)], [70]),
        ([start("a", 10, stop=50)], [stop("a", 70)], [50]),
        ([start("a", 10)], [stop("a", 30), stop("a", 35)], [30]),
    ],
)
def test_stops_find_their_runs_in_any_order(starts, stops, expected):
    for some_starts, some_stops in itertools.product(
        itertools.permutations(starts), itertools.permutations(stops)
    ):
        assert [run.stop_ns for run in runs_of(some_starts, some_stops)] == expected


def test_every_instant_has_one_owner_and_the_later_of_two_runs_wins():
    runs = runs_of(
        [start("long", 10, stop=50), start("short", 20, stop=30), start("lost", 60), start("last", 70)], []
    )

    def owners(with_grace):
        return [(since, until, run and run.start.name) for since, until, run in windows(runs, with_grace)]

    tail = [(60, 70, "lost"), (70, LAST_TIME_NS, "last")]
    assert owners(False) == [
        (0, 10, None),
        (10, 20, "long"),
        (20, 30, "short"),
        (30, 50, "long"),
        (50, 60, None),
        *tail,
    ]
    assert owners(True)[2:] == [(20, 35, "short"), (35, 55, "long"), (55, 60, None), *tail]


@pytest.mark.parametrize(
    ("later", "stops", "end"),
    [
        (start("b", 20, "j2"), [stop("b", 30, "j2")], None),
        (start("b", 20, stop=30), [], None),
        (start("b", 20, "j2"), [], 20),
        (start("b", 20), [stop("b", 30)], 20),
        (
            start("b", 10 + LONGEST_OPEN_NS, "j2"),
            [stop("b", 2 * LONGEST_OPEN_NS, "j2")],
            10 + LONGEST_OPEN_NS,
        ),
    ],
)
def test_a_run_with_no_stop_outlasts_a_short_job_but_not_its_successor(later, stops, end):
    assert runs_of([start("a", 10, "j1"), later], stops)[0].end_ns == end
