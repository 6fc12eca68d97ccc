"""The dashboard mounted in an application, behind an nginx that ends TLS and strips a prefix."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from sqla_queue.dashboard import Dashboard
from tests.dashboard.browser.support import follow, press, refresh_now, refresh_until, statuses
from tests.dashboard.support import PAGES, dead_jobs, served
from tests.support.waiting import PATIENCE, wait_until

NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
SETTINGS = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl reuseport;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location /ops/ {{
            proxy_pass {upstream}/;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""
CERTIFY = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out certificate.pem"

pytestmark = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")


@contextmanager
def nginx(folder, upstream):
    subprocess.run(["openssl", *CERTIFY.split()], cwd=folder, check=True, capture_output=True)
    with socket.socket() as reserved:  # so that nothing else takes the port
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        (folder / "nginx.conf").write_text(SETTINGS.format(port=port, upstream=upstream))
        command = [NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as server:
            try:
                wait_until(lambda: (folder / "nginx.pid").exists() or server.poll() is not None)
                assert server.poll() is None
                yield f"https://127.0.0.1:{port}"
            finally:
                server.kill()


def test_it_works_behind_nginx_and_says_when_only_nginx_is_left(app, browser, traffic, tmp_path):
    jobs = dead_jobs(app, *["no"] * 50)
    api, failed = FastAPI(), []
    api.mount("/queue", Dashboard(app.jobs, authorize=lambda request: True))
    with ExitStack() as stack, ExitStack() as application:
        upstream = application.enter_context(served(api, root_path="/ops"))
        root = f"{stack.enter_context(nginx(tmp_path, upstream))}/ops/queue/"
        context = stack.enter_context(browser.new_context(ignore_https_errors=True))
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("response", lambda answer: answer.status < 400 or failed.append(answer.url))
        page.on("request", lambda sent: sent.url.startswith(root) or failed.append(sent.url))
        for path in PAGES:
            page.goto(f"{root}jobs/{path}")
        [cookie] = context.cookies()
        assert (cookie["path"], cookie["secure"]) == ("/ops/queue/", True)

        follow(page, "Jobs")
        page.get_by_label("Task", exact=True).fill("fail")
        press(page, "Search")
        page.wait_for_url("**task=fail*")
        page.get_by_label("Select all").check()
        press(page, "Discard")
        page.wait_for_url("**/confirm?*")
        page.reload()
        press(page, "Yes, discard")
        expect(page.get_by_role("status")).to_have_text("Discarded 50 jobs.")
        assert set(statuses(app, jobs)) == {None}
        [newer] = dead_jobs(app, "again")
        page.mouse.move(0, 0)
        refresh_until(page, page.get_by_role("link", name=f"fail #{newer}").is_visible)
        assert failed == []

        application.close()
        refresh_now(page)
        expect(page.get_by_role("alert")).to_contain_text("Its server gave a 502.")
