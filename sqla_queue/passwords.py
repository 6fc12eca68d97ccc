"""Keeping passwords out of what is logged or shown, such as the URL in an error's message."""

import re

# Each alternative captures the text before its password, which `MASKED` puts back. The pattern also
# runs in SQL, so it must keep to the syntax that Python and PostgreSQL share.
PASSWORD = "|".join(
    [
        r"(://[^\s:/]*:)\S*(?=@)",
        # Prose says "unexpected token: x", so most names count only before = or as a quoted key.
        r"""((?:password['"]?\s*[=:]"""
        r"""|(?:secret|token|(?:api|access|private)[-_]?key)(?:=|['"]:))\s*)"""
        r"""(?:'[^']*'|"[^"]*"|[^\s&]+)""",
        # What follows an unescaped @ in a URL's password is taken for part of the host's name.
        r"""(host(?: name)? ['"])[^\s'"]*(?=@)""",
    ]
)
HIDDEN = "***"
MASKED = rf"\1\2\3{HIDDEN}"
SPARE_LENGTH = 500
"""A cut can leave half a password unrecognised, so text is masked with this much to spare."""

_BEFORE_AT_SIGN = re.compile(r"""(?<![^\s'"])[^\s'"]+@""")
SECRET_NAME = (
    "password|passwd|passphrase|secret|credential|authorization|cookie"
    "|(api|access|private)[-_]?key|token$"
)
_SECRET_NAME = re.compile(SECRET_NAME, re.IGNORECASE)


def without_passwords(text: str) -> str:
    return re.sub(PASSWORD, MASKED, text, flags=re.IGNORECASE)


def without_credentials(text: str) -> str:
    """Mask passwords, and also every word up to its @. For the errors of drivers and brokers.

    After an unescaped @ in a URL, a driver may quote the rest of the password as a host or a port.
    The wider rule would hide mail addresses too, so the errors of jobs get `without_passwords()`.
    """
    return _BEFORE_AT_SIGN.sub(f"{HIDDEN}@", without_passwords(text))


def masked_start(text: str, longest: int) -> str:
    """The first `longest` characters, without passwords, even one that the cut would split."""
    masked = without_passwords(text[: longest + SPARE_LENGTH])
    return masked if len(masked) <= longest else f"{masked[:longest]}…"


def is_secret(name: object) -> bool:
    """Whether the name of an argument or a column suggests that its value must be hidden."""
    return _SECRET_NAME.search(str(name)) is not None
