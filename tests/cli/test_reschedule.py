"""`reschedule`, and `enqueue` with debounce or by name."""

from tests.support.app import Email


def test_reschedule_by_id_and_by_filter(cli, shop):
    task = shop.jobs.task(name="mail")(lambda: None)
    done = shop.enqueue(task)
    shop.work()
    first, second = (shop.enqueue(task.using(delay=3600, queue=name)) for name in "ab")
    moving = ("reschedule", "shop:jobs", "--queue", "a", "--to-queue", "c", "--priority", 0)
    assert cli(*moving, "--dry-run").stdout == "Would reschedule 1 job.\n"
    assert "--yes" in cli.error(*moving)
    assert cli(*moving, "--yes").stdout == "Rescheduled 1 job.\n"
    assert [shop.get(job).queue for job in (first, second)] == ["c", "b"]
    assert "is done. Only" in cli.error("reschedule", "shop:jobs", second, done, "--now", code=1)
    shop.work()
    assert [shop.get(job).status for job in (first, second)] == ["pending", "done"]
    assert "--to-queue" in cli.error("reschedule", "shop:jobs", first, "--queue", "c")
    assert "one of" in cli.error("reschedule", "shop:jobs", first, "--now", "--delay", "5m")


def test_reschedule_rows(cli, shop):
    with shop.Session.begin() as session:
        session.enqueue(Email(id=7))
    assert cli.json("reschedule", "shop:emails", 7, "--run-at", "2100-01-01T00:00Z")["count"] == 1
    assert shop.sql("SELECT queue_run_at = '2100-01-01Z' FROM emails") == [True]
    assert "no named queues" in cli.error("reschedule", "shop:emails", "--all", "--to-queue", "b")


def test_enqueue_with_debounce(cli, shop):
    shop.jobs.task(name="index")(lambda version: None)
    options = ("--unique", "a", "--debounce", "1h", "--debounce-max", "2h")
    cli("enqueue", "shop:jobs", "index", "version=1", *options)
    assert "now has these" in cli("enqueue", "shop:jobs", "index", "version=2", *options).stdout
    assert shop.sql("SELECT payload FROM jobs WHERE run_at > now()") == [{"version": 2}]


def test_enqueue_by_name(cli, shop):
    assert "--named" in cli.error("enqueue", "shop:jobs", "ml.train", "epochs=3")
    job = cli.json("enqueue", "shop:jobs", "ml.train", "epochs=3", "--named")["id"]
    shop.jobs.task(name="ml.train", queue="ml")(lambda epochs: epochs)
    shop.work(queues=["ml"])
    assert shop.get(job).result == 3
