"""A script that installs a package from conda-forge: `_download.py PACKAGE PREFIX DOWNLOADS`."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def download(package: str, prefix: Path, downloads: Path) -> None:
    records = await solve(
        ["conda-forge"],
        [package],
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(download(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # skips interpreter shutdown, which rattler's native threads may still race
