"""Running a page of the manual: its Python blocks, in order, as one program."""

import os
import re
import subprocess
import sys

BLOCK = re.compile(r"^(<!-- fragment -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHOP_PAGE = "docs/getting-started.md"
CREATE_SHOP = "import shop; shop.Base.metadata.create_all(shop.engine)\n"


def assert_page_runs(manual, path, url, folder):
    """`manual` has each page's text by its path. A page may import Getting started's `shop.py`."""
    blocks = BLOCK.findall(manual[path])
    for _, code in blocks:
        compile(code, path, "exec")
    program = "\n".join(code for skip, code in blocks if not skip)
    if "from shop import" in program:
        (folder / "shop.py").write_text(BLOCK.search(manual[SHOP_PAGE])[2])
        program = CREATE_SHOP + program
    (folder / "page.py").write_text(program)
    environment = os.environ | {"DATABASE_URL": url.render_as_string(hide_password=False)}
    run = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
