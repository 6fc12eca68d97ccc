"""`sqla-queue schedules`, and schedules in `status`."""


def test_schedules_are_listed_counted_and_run_now(cli, shop):
    nightly = shop.jobs.task(name="nightly", cron="0 3 * * *")(lambda n=0: None)
    with shop.Session.begin() as session:
        for n in (1, 2):
            shop.jobs.schedule(session, f"feed {n}", nightly, every=300, arguments={"n": n})
    before = cli.json("schedules", "shop:jobs")
    assert [(each["name"], each["every"]) for each in before] == [
        ("feed 1", 300),
        ("feed 2", 300),
        ("nightly", None),
    ]
    page = cli("schedules", "shop:jobs", "--limit", "1")
    assert "every 5m" in page.stdout
    assert "feed 2" not in page.stdout
    assert "--after 'feed 1'" in page.stderr
    assert "3 schedules, 0 overdue." in cli("status", "shop:jobs").stdout

    runs = [cli.json("schedules", "shop:jobs", "--run", name) for name in ("feed 2", "nightly")]
    assert [shop.get(run["id"]).payload for run in runs] == [{"n": 2}, {}]
    after = cli.json("schedules", "shop:jobs")
    assert [each["next_tick"] for each in after[:2]] == [each["next_tick"] for each in before[:2]]
    assert [each["runs"][0]["id"] for each in after[1:]] == [run["id"] for run in runs]
    assert "No schedule is named 'x'" in cli("schedules", "shop:jobs", "--run", "x", code=2).stderr
