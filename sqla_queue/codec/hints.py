"""Reading annotations: resolving their names, and finding the one for a part of a value."""

import ast
import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    ForwardRef,
    LiteralString,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

UNANNOTATED: Any = inspect.Parameter.empty

# From Python 3.14 an annotation may name, without quotes, a class that doesn't exist yet. Reading
# it in the default format would raise NameError.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    _signature, _annotations = inspect.signature, inspect.get_annotations


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A callable's parameters, whose annotations may still need `resolve()`."""
    return list(_signature(function).parameters.values())


def return_annotation(function: Callable[..., Any]) -> Any:
    """What a callable is annotated to return, which may still need `resolve()`."""
    if own_code(function):
        return _annotations(getattr(function, "__func__", function)).get("return", UNANNOTATED)
    if inspect.isclass(function):
        return function
    try:
        return _signature(function).return_annotation
    except ValueError:  # many built-in functions have no signature
        return UNANNOTATED


def own_code(function: Callable[..., Any]) -> object | None:
    """The code of a function or method that wraps no other."""
    inner = getattr(function, "__func__", function)
    is_plain = type(inner) is FunctionType and not hasattr(inner, "__wrapped__")
    return inner.__code__ if is_plain else None


def awaited(hint: Any) -> Any:
    """`T` for `Awaitable[T]` and `Coroutine[Any, Any, T]`, and any other annotation as it is."""
    return get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint


def body_of(function: Any) -> Any:
    """The function that a partial or a callable object runs."""
    while isinstance(function, partial):
        function = function.func
    if is_dispatcher(function):
        return function.registry[object]
    if inspect.isroutine(function):
        return function
    is_class = inspect.isclass(function)
    return getattr(function if is_class else type(function), "__init__" if is_class else "__call__")


def is_dispatcher(function: Any) -> bool:
    """Whether `functools.singledispatch` made this function."""
    return inspect.isfunction(function) and {"dispatch", "registry"} <= vars(function).keys()


def globals_of(function: Any) -> dict[str, Any]:
    """The globals of the module in which a callable's annotations were written."""
    inner = inspect.unwrap(function)
    if isinstance(inner, partial):
        return globals_of(inner.func)
    return getattr(inspect.unwrap(body_of(inner)), "__globals__", {})


class _Alias:
    """Stands for an alias inside itself, as in `Tree = dict[str, "Tree"]`."""

    __value__: Any

    def __init__(self, name: str) -> None:
        self.__name__ = name


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate the names in an annotation, with a module's globals. Raises `NameError`."""
    resolved = _evaluate(annotation, namespace)
    aliases = {name: _Alias(name) for name in _unevaluated(resolved)}
    for name, alias in aliases.items():
        alias.__value__ = _evaluate(_evaluate(name, namespace), namespace | aliases)
    return _evaluate(resolved, namespace | aliases) if aliases else resolved


def _unevaluated(hint: Any) -> set[str]:
    if isinstance(hint, ForwardRef):
        return {hint.__forward_arg__}
    return {name for each in get_args(hint) for name in _unevaluated(each)}


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    annotated = SimpleNamespace(__annotations__={"value": annotation})
    imported: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(annotated, namespace, imported, include_extras=True)["value"]
        except NameError as error:
            name = error.name or ""
            if name in imported:
                raise
            imported |= _import_for_type_checkers(name, namespace)
            if name not in imported:
                raise


@lru_cache(maxsize=1024)
def fields_of(cls: Any) -> dict[str, Any]:
    """The resolved annotations of a class and its bases, with a generic's arguments filled in."""
    if (origin := get_origin(cls)) is not None:
        given = dict(zip(getattr(origin, "__parameters__", ()), get_args(cls), strict=False))
        return {name: _filled_in(hint, given) for name, hint in fields_of(origin).items()}
    if hasattr(cls, "model_fields"):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    fields = {}
    for base in reversed(cls.__mro__):
        namespace = {**vars(base), **getattr(sys.modules.get(base.__module__), "__dict__", {})}
        for name, annotation in _annotations(base).items():
            try:
                fields[name] = resolve(annotation, namespace)
            except TypeError:  # a ClassVar, say, which is not a field
                continue
    return fields


def _filled_in(hint: Any, given: Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(each, each) for each in free)] if free else hint


def members(hint: Any) -> list[Any]:
    """The alternatives of a union, or else the one type, without aliases and metadata."""
    if type(hint) is type:
        return [hint]
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return [member for each in get_args(hint) for member in members(each)]
    if origin is Annotated or getattr(origin, "_name", "") in ("Required", "NotRequired", "Final"):
        return members(get_args(hint)[0])
    if is_alias(hint):
        given = dict(zip(getattr(origin, "__type_params__", ()), get_args(hint), strict=False))
        return members(_filled_in(_value_of(origin or hint), given))
    if isinstance(hint, TypeVar) and hint.__constraints__:
        return [member for each in hint.__constraints__ for member in members(each)]
    if hint is LiteralString:
        return [str]
    return members(hint.__supertype__) if hasattr(hint, "__supertype__") else [hint]


def is_alias(hint: Any) -> bool:
    return type(class_of(hint)).__name__ in ("TypeAliasType", _Alias.__name__)


@lru_cache(maxsize=1024)
def _value_of(alias: Any) -> Any:
    if isinstance(alias, _Alias):
        return alias.__value__
    namespace = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    return resolve(alias.__value__, namespace | {alias.__name__: alias})


def class_of(hint: Any) -> Any:
    """`list` for `list[int]`, and a class for itself."""
    return get_origin(hint) or hint


def is_any(hint: Any) -> bool:
    return any(member is Any or member is object for member in members(hint))


def member_for(hint: Any, value: object) -> Any:
    """The alternative of `hint` that describes `value` best, or `None`."""
    alternatives = members(hint)
    for each in alternatives:
        if class_of(each) is type(value):
            return each
    for each in alternatives:
        with suppress(TypeError):  # not every annotation is a class
            if isinstance(value, dict if is_typed_dict(each) else class_of(each)):
                return each
    return None


def inside(hint: Any, value: object) -> tuple[Mapping[str, Any], Any]:
    """The annotations of a value's parts: some by name or position, and one for all the others."""
    member = member_for(hint, value)
    is_record = not isinstance(value, dict | list | tuple | set | frozenset | deque)
    if is_record or hasattr(value, "_fields") or is_typed_dict(member):
        try:
            is_described = isinstance(value, dict) or class_of(member) is type(value)
            record: Any = member if is_described else type(value)
            fields = fields_of(record)
        except NameError:
            fields = {}
        positions = enumerate(getattr(value, "_fields", ()))
        return {str(n): fields.get(name, Any) for n, name in positions} or fields, Any
    arguments = get_args(member)
    if not arguments:
        return {}, UNANNOTATED if hint is UNANNOTATED else Any
    if class_of(member) is tuple and arguments[-1] is not ...:
        return {str(n): each for n, each in enumerate(arguments)}, Any
    return {}, arguments[-1 if isinstance(value, dict) else 0]


def is_typed_dict(hint: Any) -> bool:
    return hasattr(class_of(hint), "__required_keys__")


def _import_for_type_checkers(name: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run the module's import of `name` that stands under `if TYPE_CHECKING:`.

    Such an import usually avoids a cycle while modules load, and is harmless once they have.
    """
    for statement in _guarded_imports(namespace):
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            statement.names = [alias]
            scope = {key: namespace.get(key) for key in ("__name__", "__package__", "__spec__")}
            with suppress(ImportError):
                exec(compile(ast.Module([statement], []), "<annotations>", "exec"), scope)
                return {name: scope[name]}
    return {}


def _guarded_imports(namespace: dict[str, Any]) -> Iterator[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[namespace["__name__"]]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return
    for block in ast.walk(tree):
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            yield from (
                each for each in block.body if isinstance(each, ast.Import | ast.ImportFrom)
            )
