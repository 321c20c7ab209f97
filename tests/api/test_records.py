import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ozaki
from ozaki import report


def multiply(n=2):
    ozaki.matmul(np.eye(n), np.eye(n))


def sizes(log):
    return [entry.shape[0] for entry in log]


def test_records_nest_and_stop_at_the_end_of_their_block():
    with ozaki.record() as outer:
        with ozaki.record() as inner:
            multiply(2)
        multiply(3)
    multiply(4)
    assert (sizes(outer), sizes(inner)) == ([2, 3], [2])


def test_other_threads_are_heard_only_while_records_are_process_wide():
    with ThreadPoolExecutor(1) as pool, ozaki.record() as before:
        pool.submit(multiply, 2).result()
        with ozaki.patch(), ozaki.record() as inside:
            with ozaki.patch():
                pool.submit(multiply, 3).result()
            pool.submit(multiply, 4).result()
            multiply(5)
        pool.submit(multiply, 6).result()
    assert sizes(before) == sizes(inside) == [3, 4, 5]


def test_reports_are_wanted_only_by_an_open_record_or_the_debug_log(caplog):
    caplog.set_level(logging.INFO, "ozaki")
    with ThreadPoolExecutor(1) as pool, ozaki.record():
        assert report.reports_wanted() and not pool.submit(report.reports_wanted).result()
    assert not report.reports_wanted()
    caplog.set_level(logging.DEBUG, "ozaki")
    assert report.reports_wanted()


def test_the_logger_gets_the_reports_line(caplog):
    with caplog.at_level(logging.DEBUG, "ozaki"), ozaki.record() as log:
        multiply()
    assert caplog.record_tuples == [("ozaki", logging.DEBUG, str(log[0]))]


def test_a_report_is_frozen_and_prints_as_one_line():
    entry = ozaki.Report(
        "ozaki2", "cuda", (8, 9, 10), 3, np.dtype("f8"), "entrywise", 14, 52, 11.5, 1, 3 << 29, "why"
    )
    assert str(entry) == (
        "ozaki2 on cuda, 3 of 8×9×10 float64: accuracy entrywise, 14 INT8 GEMMs, 52 bits, bound 11.5 u, "
        "1 native entry, workspace 1.5 GiB (why)"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        entry.bits = 53
