"""A step's result, stored and rebuilt just as one argument of a task is."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter
from typing import Any, TypeVar

import msgspec

from sqla_queue.codec import hints, inferred, jsonb
from sqla_queue.codec.arguments import ArgumentCodec, Snapshot
from sqla_queue.codec.notes import NOTES, fields
from sqla_queue.errors import ArgumentError, DefinitionError

RESULT = "result"
"""The key of the value in what is stored. Its notes stand beside it."""
_TYPE = "type"
"""The key of the type that was inferred for a value without an annotation."""
_REWORDED = {
    "the parameter": "what the function returns",
    "as an argument of its own": "or a list of them from a function that is annotated so",
}


class Unfit(Exception):
    """The message completes "the result ..."."""


class ResultCodec(ArgumentCodec):
    def __init__(self, annotation: Any, max_size: int) -> None:
        if any(isinstance(each, TypeVar) for each in hints.members(annotation)):
            annotation = Any  # a generic function, such as `run_sync()`, returns what it is given
        parameter = Parameter(RESULT, Parameter.KEYWORD_ONLY, annotation=annotation)
        try:
            super().__init__("", [parameter], max_size + len(wrapped("")))
        except DefinitionError as error:
            problem = str(error).partition(" cannot be rebuilt")[2] or f": {error}"
            raise Unfit(f"has a type that cannot be rebuilt{problem}") from None
        self.reference = self.references.get(RESULT)
        """Set if the result is a mapped instance, or a list of them."""
        self._is_open = hints.is_any(annotation) or annotation is hints.UNANNOTATED
        self._takes_none = self._is_open or annotation in (None, type(None))

    def take(self, value: object) -> Snapshot | None:
        """The value as it is now, or `None` if there is nothing to store. Raises `Unfit`."""
        if value is None and self._takes_none:
            return None
        try:
            if self._is_open and (shape := _shape_of(value)):
                typed = _inferred_codec(shape, self._max_size).snapshot({RESULT: value})
                typed.encoded = b'{"%s":%s,%s' % (_TYPE.encode(), shape, typed.encoded[1:])
                return typed
            return self.snapshot({RESULT: value})
        except ArgumentError as error:
            problem = str(error).removeprefix("The payload of task '' ")
            for of_argument, of_result in _REWORDED.items():
                problem = problem.replace(of_argument, of_result)
            raise Unfit(problem) from None

    def rebuild(self, stored: str | None) -> Any:
        """The value, with keys still in the place of mapped instances. Raises `Unfit`."""
        if stored is None and self._takes_none:
            return None
        if stored and stored.startswith(f'{{"{_TYPE}":'):
            parts = fields(stored)
            shape = bytes(parts.pop(_TYPE))
            codec = _inferred_codec(shape, self._max_size) if self._is_open else self
            return codec.rebuild(jsonb.encoder.encode(parts).decode())
        try:
            if stored is None or NOTES not in stored:
                return getattr(self._decode(stored or wrapped("null")), RESULT)
            return self._reader.read(stored)[RESULT]
        except (msgspec.DecodeError, RecursionError) as error:
            problem = str(error).replace(f"`$.{RESULT}", "`$").removesuffix(" - at `$`")
            raise Unfit(f"does not fit its type: {problem}") from None

    def refusal(self, name: str, problem: str) -> ArgumentError:
        return ArgumentError(problem)


def _shape_of(value: object) -> bytes | None:
    """`None` for plain JSON, and for a value that is left for the codec to judge."""
    with suppress(inferred.NotInferred, RecursionError, UnicodeEncodeError):
        if shape := inferred.shape_of([value]):
            return jsonb.encoder.encode(shape)
    return None


@lru_cache(maxsize=256)
def _inferred_codec(shape: bytes, max_size: int) -> ResultCodec:
    return ResultCodec(inferred.annotation_of(msgspec.json.decode(shape)), max_size)


def wrapped(value: str) -> str:
    """What is stored for a value that is JSON already."""
    return f'{{"{RESULT}":{value}}}'


def plain(stored: str | None) -> Any:
    """The stored value as plain JSON, for those who don't know its type."""
    return None if stored is None else msgspec.json.decode(stored).get(RESULT)


def codec_for(annotation: Any, max_size: int) -> ResultCodec:
    try:
        hash(annotation)
    except TypeError:  # as with a list in `Annotated`
        return ResultCodec(annotation, max_size)
    return _kept_codec(annotation, repr(annotation), max_size)


@lru_cache(maxsize=1024)
def _kept_codec(annotation: Any, _: str, max_size: int) -> ResultCodec:
    """Unions that differ in their order are equal, so the spelling is part of the key."""
    return ResultCodec(annotation, max_size)


def return_type(function: Callable[..., Any]) -> Any:
    """What a function says that it returns, or gives when it is awaited. Raises `Unfit`."""
    written = hints.return_annotation(function)
    if written is hints.UNANNOTATED or written is None or type(written) is type:
        return written
    try:
        return hints.awaited(hints.resolve(written, hints.globals_of(function)))
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise Unfit(
            f"has a type that cannot be found at run time ({error}); "
            "import or define it at the top level of the module"
        ) from None


class ReturnCodecs:
    """The codec for what each function returns. Functions with the same code share theirs."""

    def __init__(self, max_size: int = jsonb.DEFAULT_MAX_SIZE) -> None:
        self._max_size = max_size
        self._known: dict[object, tuple[Mapping[str, Any], ResultCodec]] = {}

    def of(self, function: Callable[..., Any]) -> ResultCodec:
        code = hints.own_code(function)
        if code is None:
            return codec_for(return_type(function), self._max_size)
        written, known = hints.return_annotation(function), self._known.get(code)
        if known is None or (known[0] is not written and known[0] != written):
            known = self._known[code] = written, codec_for(return_type(function), self._max_size)
        return known[1]
