"""The private names of sessions still mean what `internals/sessions.py` takes them to."""

from sqlalchemy import event, inspect, select
from sqlalchemy.orm import Session

from sqla_queue.internals import sessions
from tests.support.app import Order


def test_a_commit_flushes_for_as_long_as_the_session_is_not_clean():
    session, flushes = Session(), []
    assert sessions.is_clean(session)
    overrides = {sessions.IS_CLEAN: lambda: len(flushes) == 2, "flush": lambda: flushes.append(1)}
    restore = sessions.override(session, overrides)
    session.commit()
    restore()
    session.add(Order())
    assert (flushes, sessions.is_clean(session)) == ([1, 1], False)


def test_listeners_on_a_class_are_told_from_those_on_a_session():
    class Ours(Session):
        pass

    session = Ours()
    [listeners] = sessions.class_listeners(session, ["after_flush"])
    before, own = len(listeners), sessions.own_listeners(["after_flush", "after_commit"])
    event.listen(Ours, "after_flush", lambda *_: None)
    assert (len(listeners), any(own(session))) == (before + 1, False)
    event.listen(session, "after_flush", lambda *_: None)
    assert list(map(len, own(session))) == [1, 0]


def test_objects_that_are_marked_as_flushed_need_no_flush():
    session, order = Session(), Order(id=1)
    session.add(order)
    sessions.mark_flushed(session, {inspect(order)}, [])
    assert (inspect(order).persistent, sessions.is_clean(session)) == (True, True)
    session.delete(order)
    sessions.mark_flushed(session, set(), [inspect(order)])
    assert (inspect(order).deleted, sessions.is_clean(session)) == (True, True)


def test_a_select_tells_whether_it_locks():
    statements = [select(Order), select(Order).with_for_update(read=True)]
    assert list(map(sessions.locks_rows, statements)) == [False, True]
