"""Upgrade the job queue"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs_signals IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL "
        "lock_timeout = '200ms'; LOCK TABLE jobs_signals; EXIT; EXCEPTION WHEN "
        "lock_not_available THEN PERFORM pg_sleep(1); END; END LOOP; PERFORM "
        "set_config('lock_timeout', usual, true); END $lock$"
    )
    op.add_column(
        "jobs_signals",
        sa.Column(
            "transaction_id",
            sa.BigInteger(),
            server_default=sa.text("pg_current_xact_id()::text::bigint"),
            nullable=True,
        ),
        if_not_exists=True,
    )
    op.add_column(
        "jobs_signals",
        sa.Column("bookmarked_at", sa.DateTime(timezone=True), nullable=True),
        if_not_exists=True,
    )
    op.add_column(
        "jobs_signals", sa.Column("sleeper_id", sa.BigInteger(), nullable=True), if_not_exists=True
    )
    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
        op.drop_index(
            op.f("jobs_signals_bookmarks"),
            table_name="jobs_signals",
            postgresql_concurrently=True,
            if_exists=True,
        )
        op.create_index(
            op.f("jobs_signals_bookmarks"),
            "jobs_signals",
            ["serial_key", "job_id"],
            unique=False,
            postgresql_where=sa.text("bookmarked_at IS NOT NULL"),
            postgresql_concurrently=True,
        )
        op.drop_index(
            op.f("jobs_signals_unread"),
            table_name="jobs_signals",
            postgresql_concurrently=True,
            if_exists=True,
        )
        op.create_index(
            op.f("jobs_signals_unread"),
            "jobs_signals",
            ["transaction_id", "id"],
            unique=False,
            postgresql_concurrently=True,
        )

    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs_dependencies IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL"
        " lock_timeout = '200ms'; LOCK TABLE jobs_dependencies; EXIT; EXCEPTION WHEN "
        "lock_not_available THEN PERFORM pg_sleep(1); END; END LOOP; PERFORM "
        "set_config('lock_timeout', usual, true); END $lock$"
    )
    op.add_column(
        "jobs_dependencies", sa.Column("step", sa.BigInteger(), nullable=True), if_not_exists=True
    )
    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
        op.drop_index(
            op.f("jobs_dependencies_awaited"),
            table_name="jobs_dependencies",
            postgresql_concurrently=True,
            if_exists=True,
        )
        op.create_index(
            op.f("jobs_dependencies_awaited"),
            "jobs_dependencies",
            ["child_id", "step"],
            unique=False,
            postgresql_where=sa.text("step IS NOT NULL AND state = 'waiting'"),
            postgresql_concurrently=True,
        )

    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
        # Puts right the rows that the new constraints would refuse.
        repairs = [
            "WITH ended AS (DELETE FROM jobs WHERE replace(lower(btrim(status)), "
            "'canceled', 'cancelled') IN ('done', 'cancelled') RETURNING *), signalled AS"
            " (INSERT INTO jobs_signals (job_id, serial_key) SELECT id, serial_key FROM "
            "ended WHERE watched OR serial_key IS NOT NULL) INSERT INTO jobs_history (id,"
            " store, task, payload, queue, status, priority, attempts, max_attempts, "
            "enqueued_at, run_at, started_at, finished_at, claimed_by, result, "
            "last_error, errors, progress, headers, unique_key, serial_key) SELECT id, "
            "store, task, payload, queue, replace(lower(btrim(status)), 'canceled', "
            "'cancelled'), priority, attempts, max_attempts, enqueued_at, run_at, "
            "started_at, now(), claimed_by, result, last_error, errors, progress, "
            "headers, unique_key, serial_key FROM ended",
            "WITH ended AS (UPDATE jobs SET status = CASE WHEN "
            "replace(lower(btrim(status)), 'canceled', 'cancelled') NOT IN ('pending', "
            "'waiting', 'processing', 'dead') OR replace(lower(btrim(status)), "
            "'canceled', 'cancelled') = 'waiting' AND serial_key IS NULL AND parents_left"
            " IS NULL THEN 'dead' ELSE replace(lower(btrim(status)), 'canceled', "
            "'cancelled') END, last_error = CASE WHEN replace(lower(btrim(status)), "
            "'canceled', 'cancelled') NOT IN ('pending', 'waiting', 'processing', 'dead')"
            " OR replace(lower(btrim(status)), 'canceled', 'cancelled') = 'waiting' AND "
            "serial_key IS NULL AND parents_left IS NULL THEN concat_ws(chr(10), 'Its "
            "status was ' || quote_literal(status) || ', in which it could never have "
            "run', last_error) ELSE last_error END, enqueued_at = CASE WHEN enqueued_at <"
            " '1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN enqueued_at > '9999-12-31 UTC' "
            "THEN '9999-12-31 UTC' ELSE enqueued_at END, run_at = CASE WHEN run_at < "
            "'1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN run_at > '9999-12-31 UTC' THEN "
            "'9999-12-31 UTC' ELSE run_at END, started_at = CASE WHEN started_at < "
            "'1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN started_at > '9999-12-31 UTC' "
            "THEN '9999-12-31 UTC' ELSE started_at END, finished_at = CASE WHEN "
            "replace(lower(btrim(status)), 'canceled', 'cancelled') NOT IN ('pending', "
            "'waiting', 'processing', 'dead') OR replace(lower(btrim(status)), "
            "'canceled', 'cancelled') = 'waiting' AND serial_key IS NULL AND parents_left"
            " IS NULL THEN now() WHEN finished_at < '1969-12-31 UTC' THEN '1969-12-31 "
            "UTC' WHEN finished_at > '9999-12-31 UTC' THEN '9999-12-31 UTC' ELSE "
            "finished_at END, lease_expires_at = CASE WHEN replace(lower(btrim(status)), "
            "'canceled', 'cancelled') = 'processing' AND lease_expires_at IS NULL THEN "
            "now() WHEN lease_expires_at < '1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN "
            "lease_expires_at > '9999-12-31 UTC' THEN '9999-12-31 UTC' ELSE "
            "lease_expires_at END, unique_key = CASE WHEN replace(lower(btrim(status)), "
            "'canceled', 'cancelled') NOT IN ('pending', 'waiting', 'processing', 'dead')"
            " OR replace(lower(btrim(status)), 'canceled', 'cancelled') = 'waiting' AND "
            "serial_key IS NULL AND parents_left IS NULL THEN NULL ELSE unique_key END "
            "WHERE NOT ((status = ANY ('{pending,waiting,processing,dead}')) AND (status "
            "<> 'processing' OR lease_expires_at IS NOT NULL) AND ('[1969-12-31 "
            "UTC,9999-12-31 UTC]'::tstzrange @> ALL (ARRAY[enqueued_at, run_at, "
            "started_at, finished_at, lease_expires_at])) AND (status <> 'waiting' OR "
            "serial_key IS NOT NULL OR parents_left IS NOT NULL)) RETURNING id, "
            "serial_key, watched) INSERT INTO jobs_signals (job_id, serial_key) SELECT "
            "id, serial_key FROM ended WHERE watched OR serial_key IS NOT NULL",
            "UPDATE jobs_history SET enqueued_at = CASE WHEN enqueued_at < '1969-12-31 "
            "UTC' THEN '1969-12-31 UTC' WHEN enqueued_at > '9999-12-31 UTC' THEN "
            "'9999-12-31 UTC' ELSE enqueued_at END, run_at = CASE WHEN run_at < "
            "'1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN run_at > '9999-12-31 UTC' THEN "
            "'9999-12-31 UTC' ELSE run_at END, started_at = CASE WHEN started_at < "
            "'1969-12-31 UTC' THEN '1969-12-31 UTC' WHEN started_at > '9999-12-31 UTC' "
            "THEN '9999-12-31 UTC' ELSE started_at END WHERE NOT '[1969-12-31 "
            "UTC,9999-12-31 UTC]'::tstzrange @> ALL (ARRAY[enqueued_at, run_at, "
            "started_at])",
        ]
        for statement in repairs:
            op.execute(statement)

    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL lock_timeout"
        " = '200ms'; LOCK TABLE jobs; EXIT; EXCEPTION WHEN lock_not_available THEN "
        "PERFORM pg_sleep(1); END; END LOOP; PERFORM set_config('lock_timeout', "
        "usual, true); END $lock$"
    )
    op.add_column(
        "jobs",
        sa.Column("hooked_death_at", sa.DateTime(timezone=True), nullable=True),
        if_not_exists=True,
    )
    op.add_column(
        "jobs", sa.Column("expires_after", sa.Interval(), nullable=True), if_not_exists=True
    )
    op.execute(
        "ALTER TABLE jobs DROP CONSTRAINT IF EXISTS "
        "status_must_be_pending_waiting_processing_or_dead, ADD CONSTRAINT "
        "status_must_be_pending_waiting_processing_or_dead CHECK (status = ANY "
        "('{pending,waiting,processing,dead}')) NOT VALID, DROP CONSTRAINT IF EXISTS "
        "status_processing_needs_lease_expires_at, ADD CONSTRAINT "
        "status_processing_needs_lease_expires_at CHECK (status <> 'processing' OR "
        "lease_expires_at IS NOT NULL) NOT VALID, DROP CONSTRAINT IF EXISTS "
        "times_must_be_after_1969_and_before_9999, ADD CONSTRAINT "
        "times_must_be_after_1969_and_before_9999 CHECK ('[1969-12-31 UTC,9999-12-31 "
        "UTC]'::tstzrange @> ALL (ARRAY[enqueued_at, run_at, started_at, finished_at,"
        " lease_expires_at, hooked_death_at, enqueued_at + expires_after])) NOT "
        "VALID, DROP CONSTRAINT IF EXISTS "
        "status_waiting_needs_a_serial_key_or_parents, ADD CONSTRAINT "
        "status_waiting_needs_a_serial_key_or_parents CHECK (status <> 'waiting' OR "
        "serial_key IS NOT NULL OR parents_left IS NOT NULL) NOT VALID"
    )
    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
        for statement in repairs:
            op.execute(statement)

        op.execute(
            "ALTER TABLE jobs VALIDATE CONSTRAINT "
            "status_must_be_pending_waiting_processing_or_dead, VALIDATE CONSTRAINT "
            "status_processing_needs_lease_expires_at, VALIDATE CONSTRAINT "
            "times_must_be_after_1969_and_before_9999, VALIDATE CONSTRAINT "
            "status_waiting_needs_a_serial_key_or_parents"
        )
        op.drop_index(
            op.f("jobs_claim_next"), table_name="jobs", postgresql_concurrently=True, if_exists=True
        )
        op.create_index(
            op.f("jobs_claim_next"),
            "jobs",
            [
                sa.literal_column(
                    "int8or(int8shl(int8not(int8mod(int8(priority), '32768')), 48), int8and("
                    "hashtextextended(queue, hashtextextended(lane_label, int8(priority))), "
                    "'281474976710655'))"
                ),
                "run_at",
                "id",
            ],
            unique=False,
            postgresql_where=sa.text("status = 'pending'"),
            postgresql_include=["queue"],
            postgresql_concurrently=True,
        )
        op.drop_index(
            op.f("jobs_running_next"),
            table_name="jobs",
            postgresql_concurrently=True,
            if_exists=True,
        )
        op.create_index(
            op.f("jobs_running_next"),
            "jobs",
            ["started_at"],
            unique=False,
            postgresql_where=sa.text("status = 'processing' AND starts_with(lane_label, 'tl')"),
            postgresql_concurrently=True,
        )
        op.drop_index(
            op.f("jobs_expiry"), table_name="jobs", postgresql_concurrently=True, if_exists=True
        )
        op.create_index(
            op.f("jobs_expiry"),
            "jobs",
            [sa.literal_column("(timezone('UTC'::text, enqueued_at) + expires_after)")],
            unique=False,
            postgresql_where=sa.text(
                "expires_after IS NOT NULL AND claimed_by IS NULL AND status <> 'dead'"
            ),
            postgresql_concurrently=True,
        )
        op.drop_index(
            op.f("jobs_unadopted"), table_name="jobs", postgresql_concurrently=True, if_exists=True
        )
        op.create_index(
            op.f("jobs_unadopted"),
            "jobs",
            ["enqueued_at"],
            unique=False,
            postgresql_where=sa.text(
                "serial_key IS NOT NULL AND (NOT watched OR finished_at IS NOT NULL) "
                "AND status IS DISTINCT FROM 'processing' AND status IS DISTINCT FROM 'dead'"
            ),
            postgresql_concurrently=True,
        )

    op.create_table(
        "jobs_arguments",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("payload", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", name=op.f("jobs_arguments_pkey")),
    )
    op.execute(
        "DO $lz4$ BEGIN ALTER TABLE jobs_arguments ALTER payload SET COMPRESSION lz4; "
        "EXCEPTION WHEN feature_not_supported THEN NULL; END $lz4$"
    )
    op.create_table(
        "jobs_messages",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column(
            "sent_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("statement_timestamp()"),
            nullable=False,
        ),
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("payload", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "name", "id", name=op.f("jobs_messages_pkey")),
    )
    op.execute(
        "ALTER TABLE jobs_messages SET (autovacuum_vacuum_scale_factor = 0.01, "
        "autovacuum_vacuum_threshold = 5000, autovacuum_analyze_scale_factor = 0.05, "
        "autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)"
    )
    op.create_table(
        "jobs_schedules",
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("cron", sa.Text(), nullable=True),
        sa.Column("timezone", sa.Text(), nullable=True),
        sa.Column("every", sa.Double(), nullable=True),
        sa.Column("payload", postgresql.JSONB(astext_type=sa.Text()), nullable=False),
        sa.Column(
            "options", postgresql.JSONB(none_as_null=True, astext_type=sa.Text()), nullable=True
        ),
        sa.Column(
            "headers", postgresql.JSONB(none_as_null=True, astext_type=sa.Text()), nullable=True
        ),
        sa.Column("timed_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("last_tick", sa.DateTime(timezone=True), nullable=True),
        sa.Column("next_tick", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("last_error", sa.Text(), nullable=True),
        sa.Column("job_ids", postgresql.ARRAY(sa.BigInteger()), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("jobs_schedules_pkey")),
    )
    op.execute(
        "ALTER TABLE jobs_schedules SET (autovacuum_vacuum_scale_factor = 0.01, "
        "autovacuum_vacuum_threshold = 5000, autovacuum_analyze_scale_factor = 0.05, "
        "autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)"
    )
    op.create_index(op.f("jobs_schedules_due"), "jobs_schedules", ["task", "due_at"], unique=False)
    op.create_table(
        "jobs_steps",
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("claimed_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("wake_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("message_id", sa.BigInteger(), nullable=True),
        sa.Column("occurrence", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("result", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("error", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("children", sa.JSON(none_as_null=True), nullable=True),
        sa.PrimaryKeyConstraint("job_id", "name", "occurrence", name=op.f("jobs_steps_pkey")),
    )
    op.create_index(
        op.f("jobs_steps_open"),
        "jobs_steps",
        ["job_id"],
        unique=False,
        postgresql_where=sa.text("finished_at IS NULL"),
    )
    op.alter_column(
        "jobs", "queue", existing_type=sa.TEXT(), server_default="", existing_nullable=False
    )
    op.alter_column(
        "jobs",
        "priority",
        existing_type=sa.SMALLINT(),
        server_default=sa.text("-32768"),
        existing_nullable=False,
    )
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL lock_timeout"
        " = '200ms'; LOCK TABLE jobs; EXIT; EXCEPTION WHEN lock_not_available THEN "
        "PERFORM pg_sleep(1); END; END LOOP; PERFORM set_config('lock_timeout', "
        "usual, true); END $lock$"
    )
    op.drop_index(op.f("jobs_claim"), table_name="jobs", if_exists=True)
    op.drop_index(op.f("jobs_running"), table_name="jobs", if_exists=True)
    op.execute("ALTER INDEX jobs_claim_next RENAME TO jobs_claim")
    op.execute("ALTER INDEX jobs_running_next RENAME TO jobs_running")
    op.alter_column("jobs", "queue", server_default="")
    op.alter_column("jobs", "priority", server_default=sa.text("-32768"))


def downgrade() -> None:
    op.alter_column("jobs", "priority", server_default=sa.text("0"))
    op.alter_column("jobs", "queue", server_default="default")
    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
        op.drop_index(
            op.f("jobs_running_next"),
            table_name="jobs",
            postgresql_concurrently=True,
            if_exists=True,
        )
        op.create_index(
            op.f("jobs_running_next"),
            "jobs",
            ["task"],
            unique=False,
            postgresql_where="status = 'processing' AND starts_with(lane_label, 'tl')",
            postgresql_concurrently=True,
        )
        op.drop_index(
            op.f("jobs_claim_next"), table_name="jobs", postgresql_concurrently=True, if_exists=True
        )
        op.create_index(
            op.f("jobs_claim_next"),
            "jobs",
            [
                sa.literal_column(
                    "hashtextextended(queue, hashtextextended(lane_label, priority::bigint))"
                ),
                "run_at",
                "id",
            ],
            unique=False,
            postgresql_where="(status = 'pending'::text)",
            postgresql_include=["queue"],
            postgresql_concurrently=True,
        )

    op.alter_column(
        "jobs",
        "priority",
        existing_type=sa.SMALLINT(),
        server_default=sa.text("0"),
        existing_nullable=False,
    )
    op.alter_column(
        "jobs",
        "queue",
        existing_type=sa.TEXT(),
        server_default=sa.text("'default'::text"),
        existing_nullable=False,
    )
    op.drop_index(
        op.f("jobs_steps_open"),
        table_name="jobs_steps",
        postgresql_where=sa.text("finished_at IS NULL"),
    )
    op.drop_table("jobs_steps")
    op.drop_index(op.f("jobs_schedules_due"), table_name="jobs_schedules")
    op.drop_table("jobs_schedules")
    op.drop_table("jobs_messages")
    for table in ("jobs", "jobs_history"):
        op.execute(
            f"UPDATE {table} j SET payload = a.payload::jsonb || (j.payload - '$large_arguments') "
            "FROM jobs_arguments a WHERE a.job_id = j.id AND j.payload ? '$large_arguments'"
        )
    op.drop_table("jobs_arguments")
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL lock_timeout"
        " = '200ms'; LOCK TABLE jobs; EXIT; EXCEPTION WHEN lock_not_available THEN "
        "PERFORM pg_sleep(1); END; END LOOP; PERFORM set_config('lock_timeout', "
        "usual, true); END $lock$"
    )
    op.execute(
        "ALTER TABLE jobs DROP CONSTRAINT IF EXISTS "
        "status_must_be_pending_waiting_processing_or_dead, DROP CONSTRAINT IF EXISTS"
        " status_processing_needs_lease_expires_at, DROP CONSTRAINT IF EXISTS "
        "times_must_be_after_1969_and_before_9999, DROP CONSTRAINT IF EXISTS "
        "status_waiting_needs_a_serial_key_or_parents"
    )
    op.drop_index(op.f("jobs_unadopted"), table_name="jobs", if_exists=True)
    op.drop_index(op.f("jobs_expiry"), table_name="jobs", if_exists=True)
    op.drop_index(op.f("jobs_running"), table_name="jobs", if_exists=True)
    op.drop_index(op.f("jobs_claim"), table_name="jobs", if_exists=True)
    op.drop_column("jobs", "expires_after")
    op.drop_column("jobs", "hooked_death_at")
    op.execute("ALTER INDEX jobs_running_next RENAME TO jobs_running")
    op.execute("ALTER INDEX jobs_claim_next RENAME TO jobs_claim")
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs_dependencies IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL"
        " lock_timeout = '200ms'; LOCK TABLE jobs_dependencies; EXIT; EXCEPTION WHEN "
        "lock_not_available THEN PERFORM pg_sleep(1); END; END LOOP; PERFORM "
        "set_config('lock_timeout', usual, true); END $lock$"
    )
    op.drop_index(op.f("jobs_dependencies_awaited"), table_name="jobs_dependencies", if_exists=True)
    op.drop_column("jobs_dependencies", "step")
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs_signals IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL "
        "lock_timeout = '200ms'; LOCK TABLE jobs_signals; EXIT; EXCEPTION WHEN "
        "lock_not_available THEN PERFORM pg_sleep(1); END; END LOOP; PERFORM "
        "set_config('lock_timeout', usual, true); END $lock$"
    )
    op.drop_index(op.f("jobs_signals_unread"), table_name="jobs_signals", if_exists=True)
    op.drop_index(op.f("jobs_signals_bookmarks"), table_name="jobs_signals", if_exists=True)
    op.drop_column("jobs_signals", "sleeper_id")
    op.drop_column("jobs_signals", "bookmarked_at")
    op.drop_column("jobs_signals", "transaction_id")
