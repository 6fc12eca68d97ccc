"""From a name such as `shop:jobs`, `shop.jobs`, `pkg/shop.py:jobs` or `shop` to its queues."""

import importlib
import re
import sys
import traceback
from functools import reduce
from pathlib import Path
from types import ModuleType

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.monitoring.formatting import describe_error

_ATTRIBUTE = re.compile(r":\s*([\w.]*)$")  # not the colon of a Windows drive


class UnknownModule(click.UsageError):
    pass


def search_in(folder: Path) -> None:
    """Make the modules in a project's folder importable, as `python -m` would."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if (folder / "src").is_dir() and str(folder / "src") not in sys.path:
        sys.path.append(str(folder / "src"))


def import_queues(name: str) -> list[BaseQueue]:
    if "://" in name:
        raise click.UsageError("APP names a queue in your code, as in shop:jobs, not a URL")
    location, attribute, *_ = [*_ATTRIBUTE.split(name.strip()), ""]
    module, attribute = _find(_module_name(location.strip()), attribute)
    if not attribute:
        if queues := _queues_in(module):
            return list(queues.values())
        raise click.UsageError(f"{_label(module)} has no JobQueue or RowQueue")
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        problem = f"{_label(module)} has nothing called {attribute!r}"
    else:
        if isinstance(found, BaseQueue):
            return [found]
        kind = "class" if isinstance(found, type) else type(found).__name__
        problem = f"{name} is a {kind}, not a JobQueue or RowQueue"
    choices = " or ".join(f"{module.__name__}:{each}" for each in _queues_in(module))
    raise click.UsageError(f"{problem}. Did you mean {choices}?" if choices else problem)


def names_a_queue(word: str) -> bool:
    """Whether `word` is APP, rather than a task such as `mail.send`.

    A module followed by a colon can only be APP, so a wrong name after the colon is an error.
    """
    try:
        import_queues(word)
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
            f"Importing {dotted} failed{_place(error)}: {describe_error(error)}"
        ) from error


def _place(error: Exception) -> str:
    """The last line of the application's own code that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == "<module>"]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _queues_in(module: ModuleType) -> dict[str, BaseQueue]:
    # isinstance() would evaluate lazy proxies such as Flask's `request`, so the type is checked.
    members = vars(module).items()
    return {name: value for name, value in members if issubclass(type(value), BaseQueue)}


def _label(module: ModuleType) -> str:
    return getattr(module, "__file__", None) or module.__name__
