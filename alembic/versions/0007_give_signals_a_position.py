"""Give signals a position, and serial keys their bookmarks"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    own_transaction = sa.text("pg_current_xact_id()::text::bigint")
    op.add_column(
        "jobs_signals", sa.Column("transaction_id", sa.BigInteger(), server_default=own_transaction)
    )
    op.add_column("jobs_signals", sa.Column("bookmarked_at", sa.DateTime(timezone=True)))
    op.create_index(op.f("jobs_signals_unread"), "jobs_signals", ["transaction_id", "id"])
    op.create_index(
        op.f("jobs_signals_bookmarks"),
        "jobs_signals",
        ["serial_key", "job_id"],
        postgresql_where=sa.text("bookmarked_at IS NOT NULL"),
    )


def downgrade() -> None:
    op.drop_column("jobs_signals", "bookmarked_at")
    op.drop_column("jobs_signals", "transaction_id")
