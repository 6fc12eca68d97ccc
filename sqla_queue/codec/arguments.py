"""A task's arguments: checked and snapshotted at the call, rebuilt for the handler."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any

import msgspec
from sqlalchemy.orm import InstanceState, Session

from sqla_queue.codec import binary, jsonb
from sqla_queue.codec.references import Reference
from sqla_queue.errors import Abort, ArgumentError, DefinitionError

_PLAIN_JSON = "is not plain JSON, so the handler would get something else; annotate the parameter"


@dataclass(slots=True)
class Snapshot:
    """Arguments as they were at the call. Instances wait for a flush to give them their keys."""

    codec: "ArgumentCodec"
    encoded: bytes
    instances: dict[str, list[InstanceState[Any]]]

    @property
    def has_keys(self) -> bool:
        return all(state.has_identity for states in self.instances.values() for state in states)

    def check_session(self, session: Session) -> None:
        """Refuse an instance to which no flush of this session would give a key."""
        for name, states in self.instances.items():
            if any(state.identity is None and state.session is not session for state in states):
                raise self.codec.refusal(
                    name, "is not in this session: call session.add() on it first"
                )

    def payload(self) -> bytes:
        if not self.instances:
            return self.encoded
        values: dict[str, Any] = _FIELDS.decode(self.encoded)
        for name, states in self.instances.items():
            identities = [state.identity for state in states if state.identity is not None]
            if len(identities) < len(states):
                raise self.codec.refusal(name, "left the session before it was saved")
            values[name] = self.codec.references[name].stored(identities)
        return jsonb.encoder.encode(values)


class ArgumentCodec:
    """Encodes and decodes the arguments of one task. Annotations must be resolved already."""

    def __init__(self, task: str, parameters: Sequence[Parameter], max_size: int) -> None:
        self._task = task
        self._max_size = max_size
        named = [each for each in parameters if each.kind is not Parameter.VAR_KEYWORD]
        self._takes_any_keyword = len(named) < len(parameters)
        self.parameters = {each.name: each for each in named}
        self._positional = [each.name for each in named if each.kind is not Parameter.KEYWORD_ONLY]
        self.references = {
            each.name: reference
            for each in named
            if (reference := Reference.from_annotation(each.annotation))
        }
        self._typed = {each.name for each in named if each.annotation is not Parameter.empty}
        self._required = {each.name for each in named if each.default is Parameter.empty}
        try:
            stored = self._struct(named)
            values = [each for each in named if each.name not in self.references]
            plain = self._struct(values)
            self._decode = jsonb.decoder(stored).decode
            keys = [each for each in named if each.name in self.references]
            self._decode_keys = jsonb.decoder(self._struct(keys, is_partial=True)).decode
            self._validate = jsonb.decoder(plain).decode
            self._validate_lines = jsonb.decoder(plain).decode_lines
            look_alikes = {
                each.name: binary.look_alikes(each.annotation)
                for each in values
                if each.name in self._typed
            }
        except (TypeError, NameError) as error:
            raise DefinitionError(
                f"The annotations of task {task!r} cannot be rebuilt from JSON: {error}"
            ) from None
        # Bytes must not pass for text, or text for bytes. For a simple argument its type shows
        # that, while a nested one is compared with what JSON gives back.
        self._look_alikes = {name: types for name, types in look_alikes.items() if types}
        self._nested = [name for name, types in look_alikes.items() if types is None]

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        """Name the positional arguments."""
        if not args:
            return kwargs
        if len(args) > len(self._positional):
            raise ArgumentError(
                f"Task {self._task!r} takes {len(self._positional)} positional arguments "
                f"({', '.join(self._positional)}), but got {len(args)}"
            )
        named = dict(zip(self._positional, args, strict=False))
        for name in named.keys() & kwargs.keys():
            raise self.refusal(name, "was given twice")
        return {**named, **kwargs}

    def snapshot(self, arguments: Mapping[str, object]) -> Snapshot:
        self._check_names(arguments)
        values = dict(arguments)
        if not self.references:
            return Snapshot(self, self._encode(values), {})
        names = self.references.keys() & values.keys()
        instances = {name: self._states(name, values.pop(name)) for name in names}
        encoded = self._encode(values)
        if absent := {name: None for name, states in instances.items() if states is None}:
            encoded = jsonb.encoder.encode({**_FIELDS.decode(encoded), **absent})
        present = {name: states for name, states in instances.items() if states is not None}
        return Snapshot(self, encoded, present)

    def encode_plain(self, many: Sequence[Mapping[str, object]]) -> bytes | None:
        """Encode many calls, one a line, or return `None` if they need `snapshot`'s closer look."""
        if self.references or self._takes_any_keyword or len(self._typed) < len(self.parameters):
            return None
        try:
            lines = jsonb.encoder.encode_lines(many)
            if lines.count(b"\n") > len(many):  # inside a `msgspec.Raw`
                return None
            rebuilt = self._validate_lines(lines)
            for name, types in self._look_alikes.items():
                for found in {type(arguments.get(name)) for arguments in many}:
                    if issubclass(found, types):
                        return None
            for name in self._nested:
                given = [arguments.get(name) for arguments in many]
                if binary.mistaken(given, [getattr(each, name) for each in rebuilt]):
                    return None
            if jsonb.needs_checking(lines, self._max_size, values=len(many)):
                for arguments, line in zip(many, lines.split(b"\n"), strict=False):
                    if jsonb.needs_checking(line, self._max_size):
                        jsonb.encode(arguments, self._max_size)
        except (AttributeError, TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            return None
        return lines

    def decode(self, payload: str | bytes) -> dict[str, Any]:
        """The handler's keyword arguments, with keys still in the place of mapped instances."""
        try:
            arguments = msgspec.structs.asdict(self._decode(payload))
        except (msgspec.DecodeError, RecursionError) as error:
            message = f"The payload does not fit the arguments of task {self._task!r}: {error}"
            # An unknown argument may have been enqueued by newer code during a deployment, so a
            # newer worker may yet be able to run the job.
            is_newer = str(error).startswith("Object contains unknown field")
            raise (ArgumentError if is_newer else Abort)(message) from None
        if self._takes_any_keyword:
            return {**msgspec.json.decode(payload), **arguments}
        return arguments

    def decode_keys(self, payload: str) -> dict[str, Any]:
        """The part of `decode` that holds keys, or nothing if the payload doesn't fit."""
        try:
            return msgspec.structs.asdict(self._decode_keys(payload))
        except (msgspec.DecodeError, RecursionError):
            return {}

    def as_decoded(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """Some of a call's arguments, with keys in the place of instances as `decode` has them."""
        self._check_names({**dict.fromkeys(self._required), **arguments})
        decoded = dict(arguments)
        for name in self.references.keys() & arguments.keys():
            if (states := self._states(name, arguments[name])) is not None:
                decoded[name] = self.references[name].stored([s.identity or () for s in states])
        return decoded

    def digest(self, payload: bytes) -> str:
        """The same for equal arguments, whatever their order and whether defaults are spelled."""
        arguments = {
            name: value
            for name, value in self.decode(payload).items()
            if name not in self.parameters or value != self.parameters[name].default
        }
        canonical = msgspec.json.encode(arguments, enc_hook=jsonb.encoder.enc_hook, order="sorted")
        return hashlib.sha256(canonical).hexdigest()

    def refusal(self, name: str, problem: str) -> ArgumentError:
        return ArgumentError(f"Argument {name!r} of task {self._task!r} {problem}")

    def _check_names(self, arguments: Mapping[str, object]) -> None:
        if not isinstance(arguments, Mapping):
            raise ArgumentError(
                f"Task {self._task!r} needs a dict of keyword arguments for each job, "
                f"not {type(arguments).__name__}"
            )
        if not self._takes_any_keyword:
            for name in arguments.keys() - self.parameters.keys():
                known = ", ".join(self.parameters) or "no arguments"
                raise self.refusal(
                    name, f"does not exist: it takes {known}. Job options go in task.using(...)"
                )
        for name in self._required - arguments.keys():
            raise self.refusal(name, "is missing")

    def _states(self, name: str, value: object) -> list[InstanceState[Any]] | None:
        try:
            return self.references[name].states(value)
        except TypeError as error:
            raise self.refusal(name, str(error)) from None

    def _encode(self, values: dict[str, object]) -> bytes:
        for name, types in self._look_alikes.items():
            if isinstance(values.get(name), types):
                raise self._mistaken(name, "is", type(values[name]))
        try:
            encoded = jsonb.encode(values, self._max_size)
        except jsonb.Unstorable as error:
            raise self._blame(values, error) from None
        try:
            rebuilt = self._validate(encoded)
        except msgspec.ValidationError as error:
            raise self._mismatch(values, error) from None
        for name in self._nested:
            if found := binary.mistaken(values.get(name), getattr(rebuilt, name)):
                raise self._mistaken(name, "holds", found)
        if untyped := values.keys() - self._typed:
            decoded = msgspec.json.decode(encoded)
            for name in untyped:
                if decoded[name] != _as_lists(values[name]):
                    raise self.refusal(name, _PLAIN_JSON)
        return encoded

    def _mistaken(self, name: str, verb: str, found: type) -> ArgumentError:
        arrival = "be read as base64" if issubclass(found, str) else "arrive as base64 text"
        return self.refusal(
            name,
            f"{verb} {found.__name__}, which under its annotation would {arrival}: "
            "encode or decode it first, or change the annotation",
        )

    def _blame(self, values: dict[str, object], error: jsonb.Unstorable) -> ArgumentError:
        def explain(problem: jsonb.Unstorable) -> str:
            hint = "; store it in a table and pass the row, or raise max_payload_size"
            return f"{problem}{hint if isinstance(problem, jsonb.TooLarge) else ''}"

        for name, value in values.items():
            try:
                jsonb.encode({name: value}, self._max_size)
            except jsonb.Unstorable as problem:
                return self.refusal(name, explain(problem))
        return ArgumentError(f"The payload of task {self._task!r} {explain(error)}")

    def _mismatch(self, values: dict[str, object], error: Exception) -> ArgumentError:
        problem, _, path = str(error).rpartition(" - at `$.")
        name = path.rstrip("`")
        if name in values and values[name] is None:
            return self.refusal(
                name,
                "is None, which its annotation does not allow. If it is the id of an object that "
                "has not been saved yet, pass the object itself, or call session.flush() first",
            )
        return self.refusal(name, f"does not fit its annotation: {problem}")

    def _struct(
        self, parameters: Sequence[Parameter], *, is_partial: bool = False
    ) -> type[msgspec.Struct]:
        fields: list[Any] = []
        for each in parameters:
            reference = self.references.get(each.name)
            annotation = each.annotation if each.name in self._typed else Any
            field: tuple[Any, ...] = (each.name, reference.stored_type if reference else annotation)
            if each.name not in self._required:
                field += (msgspec.field(default_factory=partial(_identity, each.default)),)
            fields.append(field)
        return msgspec.defstruct(
            "Arguments",
            fields,
            kw_only=True,
            forbid_unknown_fields=not (is_partial or self._takes_any_keyword),
        )


def _identity(value: object) -> object:
    return value


def _as_lists(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value


_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
