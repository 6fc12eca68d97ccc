"""From a name such as `shop:jobs`, `shop.jobs`, `pkg/shop.py:jobs` or `shop` to its queues.

`shop:create_jobs()` names a factory, which is called.
"""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.monitoring.formatting import describe_error

_ATTRIBUTE = re.compile(r":\s*([\w.]*)$")  # not the colon of a Windows drive
_CALL = re.compile(r"(.*[:.]\s*\w+)\s*\((.*)")


class UnknownModule(click.UsageError):
    pass


def search_in(folder: Path) -> None:
    """Make the modules in a project's folder importable, as `python -m` would."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if (folder / "src").is_dir() and str(folder / "src") not in sys.path:
        sys.path.append(str(folder / "src"))


def import_queues(name: str) -> list[BaseQueue]:
    queues = _look_up(name)()
    for queue in queues:
        if not queue._definition.binds:
            raise click.UsageError(
                f"The queue of {queue.model.__name__} has no database yet. Call its bind() when "
                "the module is imported, or name a factory that does, as in 'shop:create_jobs()'"
            )
    return queues


def _look_up(name: str) -> Callable[[], list[BaseQueue]]:
    """Import the module, and return what gives its queues. No factory is called yet."""
    if "://" in name:
        raise click.UsageError("APP names a queue in your code, as in shop:jobs, not a URL")
    call = _CALL.fullmatch(name := name.strip())
    location, attribute, *_ = [*_ATTRIBUTE.split(call[1] if call else name), ""]
    module, attribute = _find(_module_name(location.strip()), attribute)
    if call and call[2].strip() != ")":
        raise click.UsageError(
            f"A factory is called with no arguments, as in '{call[1]}()'. "
            "Have it read its settings from the environment"
        )
    if not attribute:
        if queues := _queues_in(module):
            return lambda: list(queues.values())
        raise click.UsageError(f"{_label(module)} has no JobQueue or RowQueue")
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        problem = f"{_label(module)} has nothing called {attribute!r}"
    else:
        if isinstance(found, BaseQueue):
            return lambda: [found]
        if call and callable(found):
            return partial(_call_factory, name, found)
        kind = "class" if isinstance(found, type) else type(found).__name__
        problem = f"{name} is a {kind}, not a JobQueue or RowQueue"
        if isinstance(found, FunctionType):
            problem += f". To call it as a factory, write '{name}()'"
    choices = " or ".join(f"{module.__name__}:{each}" for each in _queues_in(module))
    raise click.UsageError(f"{problem}. Did you mean {choices}?" if choices else problem)


def _call_factory(name: str, factory: Callable[[], Any]) -> list[BaseQueue]:
    if inspect.iscoroutinefunction(factory):
        raise click.UsageError(
            f"{name} is async. Make it a plain `def`, and move what it awaits to @jobs.lifespan"
        )
    try:
        made = factory()
    except Exception as error:
        place = _place(error, getattr(factory, "__name__", ""))
        raise click.ClickException(f"{name} failed{place}: {describe_error(error)}") from error
    queues = list(made) if isinstance(made, list | tuple) and made else [made]
    for each in queues:
        if not isinstance(each, BaseQueue):
            raise click.UsageError(
                f"{name} returned {type(each).__name__}. "
                "Name a function that returns the JobQueue or RowQueue, or a list of them"
            )
    return queues


def names_a_queue(word: str) -> bool:
    """Whether `word` is APP, rather than a task such as `mail.send`.

    A module followed by a colon can only be APP, so a wrong name after the colon is an error.
    """
    try:
        _look_up(word)
    except click.UsageError as error:
        if ":" in word and "://" not in word and not isinstance(error, UnknownModule):
            raise
        return False
    return True


def _module_name(location: str) -> str:
    if not location.endswith(".py") and not re.search(r"[/\\]", location):
        if not all(location.split(".")):
            raise UnknownModule(f"{location!r} is no module's name. APP looks like shop:jobs")
        return location
    path = Path(location).expanduser()
    places = [Path(folder, each) for folder in ["", *sys.path] for each in (path, f"{path}.py")]
    file = next((place for place in places if place.exists()), None)
    if file is None:
        raise UnknownModule(f"There is no file {location} in {Path.cwd()}")
    # A file that is imported under two names runs twice. So the name is taken from the top of the
    # file's package, as the application's own imports have it.
    module = file.parent.resolve() / file.stem if file.is_file() else file.resolve()
    if module.name == "__init__":
        module = module.parent
    root = next(folder for folder in module.parents if not (folder / "__init__.py").exists())
    search_in(root)
    return ".".join(module.relative_to(root).parts)


def _find(dotted: str, attribute: str) -> tuple[ModuleType, str]:
    """Import the module. In `shop.jobs`, the last part may be an attribute instead."""
    try:
        return _import(dotted), attribute
    except UnknownModule:
        parent, _, last = dotted.rpartition(".")
        if attribute or not parent:
            raise
    return _import(parent), last


def _import(dotted: str) -> ModuleType:
    try:
        return importlib.import_module(dotted)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{dotted}.".startswith(f"{error.name}."):
            raise UnknownModule(
                f"There is no module {dotted!r} in {Path.cwd()} or among the installed packages"
            ) from None
        raise click.ClickException(
            f"Importing {dotted} failed{_place(error, '<module>')}: {describe_error(error)}"
        ) from error


def _place(error: Exception, function: str) -> str:
    """The last line that ran in this function of the application's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == function]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _queues_in(module: ModuleType) -> dict[str, BaseQueue]:
    # isinstance() would evaluate lazy proxies such as Flask's `request`, so the type is checked.
    members = vars(module).items()
    return {name: value for name, value in members if issubclass(type(value), BaseQueue)}


def _label(module: ModuleType) -> str:
    return getattr(module, "__file__", None) or module.__name__
