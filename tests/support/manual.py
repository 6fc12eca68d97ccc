"""Running a page of the manual: its Python blocks, in order, as one program."""

import os
import re
import subprocess
import sys

BLOCK = re.compile(r"^(<!-- fragment -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def assert_page_runs(name, text, url, folder):
    blocks = BLOCK.findall(text)
    for _, code in blocks:
        compile(code, name, "exec")
    (folder / "page.py").write_text("\n".join(code for skip, code in blocks if not skip))
    environment = os.environ | {"DATABASE_URL": url.render_as_string(hide_password=False)}
    run = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
