"""Mapped instances as arguments: they travel as their primary key and are loaded fresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from sqlalchemy import ColumnElement, Executable, TypeDecorator, bindparam, inspect, select
from sqlalchemy.orm import InstanceState, Mapper, Session

from sqla_queue.errors import Abort


@dataclass(frozen=True)
class Reference:
    """A parameter annotated `Model`, `Model | None` or `list[Model]`."""

    mapper: Mapper[Any]
    optional: bool = False
    many: bool = False

    @classmethod
    def from_annotation(cls, annotation: Any) -> Self | None:
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        members = set(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else ()
        if optional := (len(members) == 2 and NoneType in members):
            (annotation,) = (member for member in members if member is not NoneType)
        if many := (get_origin(annotation) in (list, Sequence) and bool(get_args(annotation))):
            (annotation,) = get_args(annotation)
        mapper = inspect(annotation, raiseerr=False) if isinstance(annotation, type) else None
        return cls(mapper, optional, many) if isinstance(mapper, Mapper) else None

    @property
    def stored_type(self) -> Any:
        """The type of what the payload holds in the instance's place."""
        parts = tuple(_python_type(column) for column in self.mapper.primary_key)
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

    def load(self, session: Session, stored: Any) -> object:
        if stored is None:
            return None
        if self.many:
            return [self._load_one(session, key) for key in stored]
        return self._load_one(session, stored)

    @cached_property
    def _by_key(self) -> Executable:
        """Kept, as `session.get()` would build it again for every job."""
        keys = enumerate(self.mapper.primary_key)
        return select(self.mapper).where(*(part == bindparam(f"key{n}") for n, part in keys))

    def _load_one(self, session: Session, key: object) -> object:
        parts = key if isinstance(key, tuple | list) else (key,)
        values = {f"key{index}": part for index, part in enumerate(parts)}
        instance = session.execute(self._by_key, values).scalars().unique(id).one_or_none()
        if instance is None:
            name = f"{self.mapper.class_.__name__} {', '.join(map(str, parts))}"
            raise Abort(f"{name} no longer exists: it was deleted")
        return instance


def _python_type(column: ColumnElement[Any]) -> Any:
    if isinstance(column.type, TypeDecorator):  # it reports the type that it wraps
        return Any
    try:
        python_type = column.type.python_type
    except NotImplementedError:
        return Any
    return Any if python_type is object else python_type
