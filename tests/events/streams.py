"""A stream of numbers with keys, and what must be true of it at the far end of a relay."""

KEYS = 50


def publish_stream(app, broker, count):
    topic = app.jobs.topic("numbers", int, key=lambda number: number % KEYS)
    topic.relay(broker, group="out", size=20)
    with app.Session.begin() as session:
        for number in range(count):
            session.publish(topic, number)


def done(app):
    return app.sql("SELECT count(*) FROM jobs_history WHERE status = 'done'")[0]


def check_stream(received, count):
    """Given (id, body) pairs: none is lost, repeats keep their id, and keys keep their order."""
    numbers = [int(body) for _, body in dict.fromkeys(received)]
    assert len({message_id for message_id, _ in received}) == count
    for key in range(KEYS):
        assert [n for n in numbers if n % KEYS == key] == list(range(key, count, KEYS))
