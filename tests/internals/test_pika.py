"""The private names of pika still mean what `internals/pika.py` takes them to."""

import socket

import pika

from sqla_queue.internals.pika import abort
from tests.support.waiting import PATIENCE


def test_abort_ends_a_connection_whose_peer_says_nothing():
    ended = []

    def on_end(connection, reason):
        ended.append(connection.is_closed)
        connection.ioloop.stop()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        parameters = pika.ConnectionParameters(*silent.getsockname(), stack_timeout=None)
        connection = pika.SelectConnection(parameters, on_open_error_callback=on_end)
        connection.ioloop.call_later(0, lambda: abort(connection))
        connection.ioloop.call_later(PATIENCE, connection.ioloop.stop)
        connection.ioloop.start()
        connection.ioloop.close()
    assert ended == [True]
