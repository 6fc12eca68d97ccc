"""What the command line shows of how a task's jobs fail, give up and expire."""

from datetime import datetime, timedelta


def test_tasks_are_listed_with_their_options_and_hooks(cli, shop):
    send = shop.jobs.task(name="send", retry_on=OSError, expires=90, queue="mail")(lambda: None)
    shop.jobs.task(name="plain")(lambda: None)
    send.on_dead(lambda: None)
    shop.jobs.on_dead(name="report")(lambda job: None)
    shop.emails.handler(timeout=5)(lambda email: None)

    lines = [" ".join(line.split()) for line in cli("tasks", "shop:jobs").stdout.splitlines()]
    assert lines[-2:] == [
        "plain default 20 any error report",
        "send mail 20 OSError 1m 30s send.on_dead, report",
    ]
    [rows] = cli.json("tasks", "shop:emails")
    assert (rows["task"], rows["timeout"], rows["retry_on"]) == ("Email", 5, None)


def test_expiry_is_given_and_shown(cli, shop):
    shop.jobs.task(name="send")(lambda: None)
    cli("enqueue", "shop:jobs", "send", "--expires", "5m")
    job = cli.json("show", "shop:jobs", 1)
    enqueued, expires = (datetime.fromisoformat(job[at]) for at in ("enqueued_at", "expires_at"))
    assert expires - enqueued == timedelta(minutes=5)
    assert "Expires" in cli("show", "shop:jobs", 1).stdout
    assert "more than zero" in cli.error("enqueue", "shop:jobs", "send", "--expires", "0")
