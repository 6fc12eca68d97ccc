"""The library's loggers, which never raise and which only their own name can switch off."""

import logging
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqla_queue.passwords import without_passwords


class SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """Logging runs the application's record factory, filters and handlers, any of which may raise.

    The thread that logs may hold jobs, so it must go on. The message then goes to stderr.
    """

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        except BaseException as error:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and isinstance(error, KeyboardInterrupt):
                raise
            with suppress(BaseException):
                text = str(msg) % args if args else msg
                cause = "".join(traceback.format_exception_only(error))
                sys.stderr.write(without_passwords(f"{text}\nLogging this failed: {cause}"))


def get_logger(name: str) -> SafeLogger:
    logger = logging.getLogger(name)
    if not isinstance(logger, _Resilient):
        # The application may already hold this logger, and may have chosen its class.
        base = type(logger)
        logger.__class__ = type(base.__name__, (_Resilient, base), {})
    return SafeLogger(logger)


class _Resilient(logging.Logger):
    def __setattr__(self, name: str, value: object) -> None:
        """By default, `dictConfig` and `fileConfig` disable every logger that they don't name.

        That would silence a worker by accident. Only the caller tells it from a deliberate
        `logger.disabled = True`.
        """
        is_disabling = name == "disabled" and value
        if not (is_disabling and sys._getframe(1).f_globals.get("__name__") == "logging.config"):
            super().__setattr__(name, value)

    def makeRecord(
        self,
        name: str,
        level: int,
        fn: str,
        lno: int,
        msg: object,
        args: Any,
        exc_info: Any,
        func: str | None = None,
        extra: Mapping[str, object] | None = None,
        sinfo: str | None = None,
    ) -> logging.LogRecord:
        """`logging` refuses an `extra` field that the application's record factory also sets."""
        record = super().makeRecord(name, level, fn, lno, msg, args, exc_info, func, None, sinfo)
        vars(record).update(extra or {})
        return record
