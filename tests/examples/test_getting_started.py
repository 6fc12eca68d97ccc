"""Follows docs/getting-started.md from an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "getting-started.md").read_text()


def test_a_new_user_gets_a_receipt_sent(url, tmp_path):
    shop, env_lines = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    _install, initialise, *commands = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    environment = os.environ | {
        "DATABASE_URL": url.render_as_string(hide_password=False),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def run(script):
        command = ["sh", "-ec", script]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    (tmp_path / "shop.py").write_text(shop)
    run(initialise)
    env = tmp_path / "migrations" / "env.py"
    env.write_text(env.read_text().replace("\ntarget_metadata = None", "\n" + env_lines))
    assert "Sending a receipt to ada@example.com" in run("".join(commands))
