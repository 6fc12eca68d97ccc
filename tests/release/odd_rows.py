"""Rows that plain SQL could write to a release's tables, and the status that each must end in."""

from sqlalchemy import text

# A name, the columns that make the row odd, and its status once workers have done what they can.
_OF_BOTH = {
    "never": ({"run_at": "infinity"}, "pending"),
    "far off": ({"run_at": "12000-01-01"}, "pending"),
    "first": ({"run_at": "-infinity", "enqueued_at": "0001-01-01"}, "done"),
    "capital": ({"status": "Pending "}, "done"),
    "no lease": ({"status": "processing"}, "done"),
    "endless lease": ({"status": "processing", "lease_expires_at": "infinity"}, "processing"),
    "made up": ({"status": "on hold", "last_error": "earlier"}, "dead"),
    "waits for nothing": ({"status": "waiting"}, "dead"),
    "marked done": ({"status": "done", "result": "5"}, "done"),
    "marked canceled": ({"status": "CANCELED"}, "cancelled"),
    "long dead": ({"status": "dead", "finished_at": "-infinity"}, "dead"),
    "odd json": ({"errors": "7", "progress": "[]", "headers": "null", "attempts": "-3"}, "done"),
}
JOBS = _OF_BOTH | {
    "ended turn": ({"status": "done", "serial_key": "odd"}, "done"),
    "next turn": ({"status": "waiting", "serial_key": "odd"}, "done"),
    "last turn": ({"serial_key": "odd", "priority": "9"}, "done"),
}
EMAILS = _OF_BOTH | {"only a status": ({}, "done")}


def write(app):
    """Return the ids of the jobs by name. An email's address is "odd " and its name."""
    # The release runs this one, and so leaves an odd time in history.
    ids = {"in history": _insert_job(app, "in history", {"enqueued_at": "infinity"})}
    app.work()
    for name, (values, _) in JOBS.items():
        ids[name] = _insert_job(app, name, values)
    for name, (values, _) in EMAILS.items():
        queued = {f"queue_{key}": each for key, each in ({"status": "pending"} | values).items()}
        _insert(app, "emails", {"address": f"odd {name}"} | queued)
    return ids


def _insert_job(app, name, values):
    return _insert(app, "jobs", {"task": "echo", "payload": f'{{"value": "{name}"}}'} | values)


def _insert(app, table, values):
    literals = ", ".join(f"'{each}'" for each in values.values())
    key = "id" if table == "jobs" else "address"
    statement = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({literals}) RETURNING {key}"
    with app.engine.begin() as connection:
        return connection.scalar(text(statement))
