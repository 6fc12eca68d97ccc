"""A busy application's tables, filled with plain SQL, for the suites that time looking at them."""

from datetime import UTC, datetime, time, timedelta

from sqlalchemy import URL
from sqlalchemy.orm import DeclarativeBase, Mapped

from perf import database
from perf.app import App
from sqla_queue import JobMixin

LIVE = 1_000_000
FINISHED_PER_LIVE = 5
DAYS = 7

_COLUMNS = "task, queue, tenant_id, payload, status, attempts, last_error, errors"
_VALUES = """
    (ARRAY['send_receipt', 'resize_image', 'sync_account', 'build_report'])[1 + n % 4],
    (ARRAY['default', 'default', 'default', 'mail', 'mail', 'media', 'reports'])[1 + n % 7],
    n % 1000, jsonb_build_object('order_id', n, 'email', 'customer' || n || '@example.com'),
    status, (status <> 'pending')::int, error,
    CASE WHEN error IS NOT NULL THEN jsonb_build_array(jsonb_build_object(
        'attempt', 1, 'at', at, 'error', error, 'traceback', repeat('  File "shop.py"', 40))) END"""
_ERROR = """(ARRAY['TimeoutError: no answer for order ' || n, 'KeyError: ' || n,
    'HTTPError: the gateway answered ' || 500 + n % 7 || ' to req_' || left(md5(n::text), 14)])
    [1 + n % 3]"""

# In each thousand live jobs, 10 are dead, 1 is running, 100 are for later and the rest are due.
_FILL_LIVE = f"""
INSERT INTO jobs (
    id, {_COLUMNS}, enqueued_at, run_at, started_at, finished_at, claim_token, lease_expires_at)
SELECT n, {_VALUES}, at, at + interval '1 day' * (n % 10 = 5)::int,
    CASE WHEN status <> 'pending' THEN at END, CASE WHEN status = 'dead' THEN at END,
    CASE WHEN status = 'processing' THEN n END,
    CASE WHEN status = 'processing' THEN now() + interval '1 day' END
FROM (
    SELECT n, now() - interval '6 hours' * (({{last}} - n)::float / {{count}}) AS at,
        CASE WHEN n % 100 = 0 THEN 'dead' WHEN n % 1000 = 1 THEN 'processing' ELSE 'pending' END
        AS status, CASE WHEN n % 100 = 0 THEN {_ERROR} END AS error
    FROM generate_series({{first}}, {{last}}) AS n
) AS numbered"""

# One finished job in a hundred failed once, and one in a thousand was cancelled.
_FILL_HISTORY = f"""
INSERT INTO jobs_history (id, {_COLUMNS}, priority, enqueued_at, run_at, started_at, finished_at)
SELECT n, {_VALUES}, 0, at - waited, at - waited, at - interval '80 ms', at
FROM (
    SELECT n, interval '100 ms' * (1 + n % 23) AS waited,
        '{{now}}'::timestamptz - interval '{DAYS} days' * (1 - n::float / {{count}}) AS at,
        CASE WHEN n % 1000 = 1 THEN 'cancelled' ELSE 'done' END AS status,
        CASE WHEN n % 100 = 0 THEN {_ERROR} END AS error
    FROM generate_series(1, {{count}}) AS n
) AS numbered"""


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"
    tenant_id: Mapped[int | None]


def backlog(url: URL, live: int = LIVE) -> App:
    """An application with so many live jobs, and five times as many finished over a week."""
    app, now, finished = App(url, Job), datetime.now(UTC), live * FINISHED_PER_LIVE
    first_day = datetime.combine(now - timedelta(days=DAYS), time(), UTC)
    for day in (first_day + timedelta(days=number) for number in range(DAYS + 2)):
        database.execute(
            url,
            f"CREATE TABLE jobs_history_{day:%Y%m%d} PARTITION OF jobs_history "
            f"FOR VALUES FROM ('{day}') TO ('{day + timedelta(days=1)}')",
        )
    last = finished + live
    database.execute(url, _FILL_HISTORY.format(now=now, count=finished))
    database.execute(url, _FILL_LIVE.format(count=live, first=finished + 1, last=last))
    database.execute(url, f"ALTER TABLE jobs ALTER id RESTART WITH {last + 1}")
    database.execute(url, "VACUUM ANALYZE")
    return app
