"""Add dead hooks and expiry"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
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
    # Works without blocking writers. The block commits what came before it, so keep that
    # safe to run twice. It fails if env.py holds a transaction of its own open.
    with op.get_context().autocommit_block():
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


def downgrade() -> None:
    op.execute(
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN LOCK "
        "TABLE jobs IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN SET LOCAL lock_timeout"
        " = '200ms'; LOCK TABLE jobs; EXIT; EXCEPTION WHEN lock_not_available THEN "
        "PERFORM pg_sleep(1); END; END LOOP; PERFORM set_config('lock_timeout', "
        "usual, true); END $lock$"
    )
    op.drop_index(op.f("jobs_expiry"), table_name="jobs", if_exists=True)
    op.drop_column("jobs", "expires_after")
    op.drop_column("jobs", "hooked_death_at")
