from hypothesis import given
from hypothesis import strategies as st

from repro.versions import narrowing
from repro.versions.trial import Result

GOOD, BAD, CHANGED, SKIPPED = Result.GOOD, Result.BAD, Result.CHANGED, Result.SKIPPED


def search(row):
    results = {0: row[0], len(row) - 1: row[-1]}
    while (place := narrowing.following(results)) is not None:
        assert place not in results
        results[place] = row[place]
    return narrowing.bounds(results), results


def stretch(*results):
    return st.lists(st.sampled_from(results), max_size=20)


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_clean_row_takes_no_more_steps_than_were_promised(good, bad):
    bounds, results = search([GOOD] * good + [BAD] * bad)
    assert bounds == (good - 1, good)
    assert len(results) - 2 <= narrowing.steps_left({0: GOOD, good + bad - 1: BAD})


@given(stretch(GOOD, SKIPPED), stretch(BAD, SKIPPED))
def test_skips_leave_the_tightest_range_that_can_be_known(before, after):
    row = [GOOD, *before, *after, BAD]
    last_good = max(place for place, result in enumerate(row) if result is GOOD)
    assert search(row)[0] == (last_good, row.index(BAD))


@given(stretch(GOOD, SKIPPED, CHANGED), stretch(BAD, SKIPPED, CHANGED))
def test_other_failures_never_put_the_change_outside_the_answer(before, after):
    row = [GOOD, *before, *after, BAD]
    (good, bad), _ = search(row)
    assert (row[good], row[bad]) == (GOOD, BAD)
    assert good <= len(before) < bad


def test_a_long_stretch_of_another_failure_is_not_tried_release_by_release():
    bounds, results = search([GOOD, *[CHANGED] * 60, BAD])
    assert bounds == (0, 61)
    assert len(results) <= 61 // 3
