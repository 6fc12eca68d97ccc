"""Dashboards on real servers, and a client that fills in their forms."""

import re
import socket
import threading
from contextlib import contextmanager

import httpx2
import uvicorn

from sqla_queue import Abort
from tests.support.waiting import wait_until

PAGES = ["", "jobs", "tasks", "dead", "workers", "schedules", "topics", "doctor"]
HOSTILE = "\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"


@contextmanager
def served(asgi_app, **options):
    """Run an ASGI application on loopback, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(asgi_app, log_config=None, ws="none", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Client(httpx2.Client):
    def __init__(self, base_url, **options):
        super().__init__(base_url=base_url, trust_env=False, verify=False, timeout=60, **options)

    def page(self, path, **query):
        response = self.get(path, params=query or None)
        assert response.status_code == 200, response.text
        return response.text

    def submit(self, path, headers=None, **fields):
        """Post as one of the dashboard's forms does."""
        self.get("-/icon.svg")
        return self.post(
            path, data={"csrf": self.cookies["sqla_queue_csrf"], **fields}, headers=headers
        )

    def plan(self, path, **fields):
        """Ask for a change that has to be confirmed, and return the name of its plan."""
        return self.submit(path, **fields).headers["location"].partition("confirm?plan=")[2]

    def confirm(self, path, **fields):
        """Ask for a change and confirm it, and return the text of the page that follows."""
        response = self.submit(path, **fields)
        if plan := response.headers["location"].partition("confirm?plan=")[2]:
            response = self.submit(f"{path.partition('/')[0]}/confirm", plan=plan)
        return self.after(response)

    def after(self, response):
        """The text of the page that a form's answer leads to."""
        return text_of(self.page(self.base_url.join(response.headers["location"])))

    def listed(self, path="jobs/jobs", **query):
        """The ids in a list of jobs."""
        return [int(each) for each in re.findall(r'/job\?id=(\d+)"', self.page(path, **query))]


def text_of(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def dead_jobs(app, *reasons, task="fail", **using):
    """A job for each reason, which dies of it."""

    def fail(reason: str):
        raise Abort(reason)

    failing = app.jobs.tasks.get(task) or app.jobs.task(name=task)(fail)
    ids = app.enqueue_many(failing.using(**using), [{"reason": reason} for reason in reasons])
    app.work()
    return ids
