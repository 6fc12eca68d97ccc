"""Ways for an application's database to refuse the writes to some rows."""


def raise_when(app, condition, *, table="jobs", on="UPDATE", code="42501", deferred=False):
    """A trigger that raises while the condition holds. `lift()` turns it off."""
    app.sql("CREATE TABLE IF NOT EXISTS lifted (at timestamptz)")
    app.sql("GRANT SELECT ON lifted TO PUBLIC")
    app.sql(
        "CREATE OR REPLACE FUNCTION forbid() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " IF NOT EXISTS (TABLE lifted) THEN RAISE 'on legal hold' USING ERRCODE = TG_ARGV[0];"
        " END IF; RETURN NULL; END $$"
    )
    kind, timing = ("CONSTRAINT", "INITIALLY DEFERRED") if deferred else ("", "")
    app.sql(
        f"CREATE {kind} TRIGGER forbid_{on} AFTER {on} ON {table} {timing}"
        f" FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION forbid('{code}')"
    )


def lift(app):
    app.sql("INSERT INTO lifted DEFAULT VALUES")
