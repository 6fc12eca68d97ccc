"""Giving libpq the root certificates that Python's `ssl` module trusts.

libpq's own `sslrootcert=system` will not do. The OpenSSL inside psycopg's wheels looks in the
folders of the machine that built it, and so finds no certificate at all.
"""

import re
import ssl
import tempfile
from pathlib import Path

# OpenSSL looks only at those files of a folder that are named for a certificate's hash.
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")

_files: dict[str, Path] = {}
# Two threads may each write the same file. A folder is removed once nothing refers to it, so all
# are kept here, or one thread would delete the file that the other is about to connect with.
_folders: list[tempfile.TemporaryDirectory[str]] = []


def system_roots() -> str | None:
    """The path of a file with all that `ssl.create_default_context()` trusts."""
    paths = ssl.get_default_verify_paths()
    files = [Path(paths.cafile)] if paths.cafile else []
    if paths.capath:
        files += sorted(f for f in Path(paths.capath).iterdir() if _HASHED_NAME.fullmatch(f.name))
    texts = [file.read_text("latin-1") for file in files if file.is_file()]
    # On Windows the certificates are in no file, but only in the context.
    return _file_of(texts or _certificates_in(ssl.create_default_context()))


def roots_of(context: ssl.SSLContext) -> str | None:
    """The path of a file with the authorities that the context has loaded, if it has any."""
    return _file_of(_certificates_in(context))


def _certificates_in(context: ssl.SSLContext) -> list[str]:
    return [ssl.DER_cert_to_PEM_cert(each) for each in context.get_ca_certs(binary_form=True)]


def _file_of(certificates: list[str]) -> str | None:
    if not (text := "\n".join(certificates)):
        return None
    # The folder is removed at exit, which a forked child may have reached already.
    if not (file := _files.get(text)) or not file.exists():
        _folders.append(folder := tempfile.TemporaryDirectory(prefix="sqla-queue-roots-"))
        (file := Path(folder.name, "roots.pem")).write_text(text, "latin-1")
        _files[text] = file
    return str(file)
