"""A kept stack gives the very text that Python would print."""

import traceback

import pytest

from sqla_queue.codec import tracebacks


def plain(number):
    return {}[number] if number % 2 else [][number]


def caused(number):
    try:
        plain(number)
    except LookupError as error:
        raise ValueError(number) from error


def during(number):
    try:
        caused(number)
    finally:
        plain(number + 1)


def silenced(number):
    try:
        plain(number)
    except LookupError:
        raise OSError(number, "gone") from None


def grouped(number):
    members = [raised_by(each, number) for each in (plain, during)]
    members[0].add_note(f"note {number}")
    raise ExceptionGroup("outer", [ExceptionGroup("inner", members), TypeError("never raised")])


def circular(number):
    first, second = raised_by(plain, number), raised_by(caused, number)
    first.__cause__, second.__cause__ = second, first
    raise first


def recursive(number):
    return recursive(number)


def misspelled(number):
    return numbr  # noqa: F821


def not_python(number):
    compile(f"{number} +", "typed", "eval")


def raised_by(function, number):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(number)
    return caught.value


@pytest.mark.parametrize(
    "function",
    [plain, caused, during, silenced, grouped, circular, recursive, misspelled, not_python],
)
def test_the_text_is_pythons_own(function):
    for number in range(4):
        error = raised_by(function, number)
        assert tracebacks.formatted(error) == "".join(traceback.format_exception(error))


def test_few_stacks_are_kept():
    for number in range(500):
        code = compile("1 / 0", f"generated {number}", "eval")
        assert f"generated {number}" in tracebacks.formatted(raised_by(eval, code))
    assert 0 < len(tracebacks._stacks) <= 200


def test_a_flood_of_failures_is_logged_in_short_and_stored_in_full(app, caplog):
    @app.jobs.task(max_attempts=2, backoff=0)
    def flooding(number: int) -> None:
        plain(number)

    ids = app.enqueue_many(flooding, [{"number": 2 * n + 1} for n in range(1000)])
    app.work(concurrency=100)
    logged = [record for record in caplog.records if record.name == "sqla_queue.job"]
    retries, deaths = ([r for r in logged if r.attempt == attempt] for attempt in (1, 2))
    assert sorted(r.job_id for r in retries) == sorted(r.job_id for r in deaths) == ids
    assert all(record.exc_info for record in (retries[0], *deaths))
    assert {r.getMessage().rpartition(" of 2 ")[2] for r in retries if not r.exc_info} == {
        "with KeyError"
    }
    stored = "errors->0->>'traceback' LIKE '%in plain%KeyError: ' || (payload->>'number') || E'\\n'"
    assert app.sql(f"SELECT count(*) FROM jobs WHERE {stored}") == [1000]
