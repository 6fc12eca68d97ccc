"""Mapped instances as arguments: they travel as their primary key and are loaded fresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Self, TypeVar, Union, get_args, get_origin

from sqlalchemy import ColumnElement, Executable, TypeDecorator, bindparam, inspect, select
from sqlalchemy.orm import InstanceState, Mapper, Session

from sqla_queue.errors import Abort, DefinitionError

T = TypeVar("T")
Key = tuple[Any, ...]
LOCK = "sqla_queue.locked"

Locked = Annotated[T, LOCK]
"""`Locked[Order]` is an `Order` whose row stays locked for as long as the handler runs."""


@dataclass(frozen=True)
class Reference:
    """A parameter annotated `Model`, `Model | None` or `list[Model]`."""

    mapper: Mapper[Any]
    optional: bool = False
    many: bool = False
    locked: bool = False

    @classmethod
    def from_annotation(cls, annotation: Any) -> Self | None:
        locked, whole, annotation = is_locked(annotation), annotation, _bare(annotation)
        members = set(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else ()
        if optional := (len(members) == 2 and NoneType in members):
            (annotation,) = (_bare(member) for member in members if member is not NoneType)
        if many := (get_origin(annotation) in (list, Sequence) and bool(get_args(annotation))):
            (annotation,) = map(_bare, get_args(annotation))
        mapper = inspect(annotation, raiseerr=False) if isinstance(annotation, type) else None
        if isinstance(mapper, Mapper):
            return cls(mapper, optional, many, locked)
        if locked:
            raise DefinitionError(f"Locked[...] takes a mapped class, which {whole} doesn't name")
        return None

    @property
    def stored_type(self) -> Any:
        """The type of what the payload holds in the instance's place."""
        parts = tuple(python_type(column) for column in self.mapper.primary_key)
        stored: Any = parts[0] if len(parts) == 1 else tuple[parts]  # type: ignore[valid-type]
        stored = list[stored] if self.many else stored
        return stored | None if self.optional else stored

    def states(self, value: object) -> list[InstanceState[Any]] | None:
        """The instances in an argument. Raises `TypeError` if it holds anything else."""
        if value is None and self.optional:
            return None
        model = self.mapper.class_
        instances = value if self.many else [value]
        if not isinstance(instances, list | tuple):
            raise TypeError(f"must be a list of {model.__name__} instances")
        for instance in instances:
            if not isinstance(instance, model):
                raise TypeError(
                    f"must be an instance of {model.__name__}, not {type(instance).__name__}; "
                    "pass the object itself"
                )
        return [inspect(instance, raiseerr=True) for instance in instances]

    def stored(self, identities: list[tuple[Any, ...]]) -> object:
        keys = [identity[0] if len(identity) == 1 else identity for identity in identities]
        return keys if self.many else keys[0]

    def keys(self, stored: Any) -> list[Key]:
        """The primary keys in what the payload holds."""
        stored = [] if stored is None else stored if self.many else [stored]
        return [tuple(key) if isinstance(key, tuple | list) else (key,) for key in stored]

    def argument(self, stored: object, instances: list[object]) -> object:
        """What the handler gets, given the instance for each of `keys(stored)`."""
        return None if stored is None else instances if self.many else instances[0]

    def load(self, session: Session, stored: Any) -> object:
        instances = [load_one(session, self.mapper, key) for key in self.keys(stored)]
        return self.argument(stored, instances)


def is_locked(annotation: Any) -> bool:
    return annotation is LOCK or any(map(is_locked, get_args(annotation)))


def load_one(session: Session, mapper: Mapper[Any], key: Key) -> object:
    values = {f"key{index}": part for index, part in enumerate(key)}
    instance = session.execute(_by_key(mapper), values).scalars().unique(id).one_or_none()
    if instance is None:
        name = f"{mapper.class_.__name__} {', '.join(map(str, key))}"
        raise Abort(f"{name} no longer exists: it was deleted")
    return instance


@lru_cache(maxsize=1024)
def _by_key(mapper: Mapper[Any]) -> Executable:
    """The SELECT of one instance. It is cached, where `session.get()` builds one each time."""
    named = (part == bindparam(f"key{index}") for index, part in enumerate(mapper.primary_key))
    return select(mapper).where(*named).execution_options(populate_existing=True)


def _bare(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def python_type(column: ColumnElement[Any]) -> Any:
    # A decorator reports the Python type of what it wraps, which need not be its own.
    if isinstance(column.type, TypeDecorator):
        return Any
    try:
        python_type = column.type.python_type
    except NotImplementedError:
        return Any
    return Any if python_type is object else python_type
