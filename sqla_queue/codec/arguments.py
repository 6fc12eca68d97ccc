"""A task's arguments: checked and snapshotted at the call, rebuilt for the handler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict
from sqlalchemy.orm import InstanceState, Session

from sqla_queue.codec import exact, jsonb, notes, scalars
from sqla_queue.codec.digests import chosen_members, digest, may_hold_models, surprises_in
from sqla_queue.codec.notes import LEFT_OUT, NOTES, Note, fields
from sqla_queue.codec.reader import Reader
from sqla_queue.codec.references import Reference
from sqla_queue.errors import Abort, ArgumentError, DefinitionError

_TOO_LARGE = "; store it in a table and pass the row, or raise max_payload_size"


class UnknownArgument(ArgumentError):
    """During a deployment it may come from newer code, so a newer worker may yet run the job."""


UnknownArgument.__name__ = ArgumentError.__name__  # which is the name that users know


@dataclass(slots=True)
class Snapshot:
    """Arguments as they were at the call. Instances wait for a flush to give them their keys."""

    codec: "ArgumentCodec"
    encoded: bytes
    instances: dict[str, list[InstanceState[Any]]]

    @property
    def has_keys(self) -> bool:
        return all(state.has_identity for states in self.instances.values() for state in states)

    @property
    def rows(self) -> list[InstanceState[Any]]:
        return [state for states in self.instances.values() for state in states]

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
        values: dict[str, Any] = fields(self.encoded)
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
        self._required = {each.name for each in named if each.default is Parameter.empty}
        try:
            self._reader = Reader(parameters, self.references)
        except (TypeError, NameError, RecursionError) as error:
            raise DefinitionError(
                f"The annotations of task {task!r} cannot be rebuilt from JSON: {error}. "
                "Use a dataclass or a pydantic model there, with types that exist at run time"
            ) from None
        self._decode = self._reader.decode
        self._safe_types = {each.name: scalars.safe_types(each.annotation) for each in named}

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
            encoded = jsonb.encoder.encode({**fields(encoded), **absent})
        present = {name: states for name, states in instances.items() if states is not None}
        return Snapshot(self, encoded, present)

    def encode_plain(self, many: Sequence[Mapping[str, object]]) -> bytes | None:
        """Encode many calls, one a line, or return `None` if they need `snapshot`'s closer look."""
        if self.references:
            return None
        try:
            if lines := scalars.encode_lines(
                many, self._safe_types, self._required, self._max_size
            ):
                return lines
            lines = jsonb.encode_lines(many, self._max_size)
            shared = self._reader.shared_notes(many, lines)
            if not shared:
                return None if shared is None else lines
            lines = notes.attach_to_lines(lines, shared)
            return lines if jsonb.lines_fit(lines, self._max_size) else None
        except (
            AttributeError,
            KeyError,
            TypeError,
            ValueError,
            RecursionError,
            exact.Changed,
            msgspec.MsgspecError,
        ):
            return None

    def decode(self, payload: str | bytes) -> dict[str, Any]:
        """The handler's keyword arguments, with keys still in the place of mapped instances."""
        try:
            if not self._takes_any_keyword:
                try:
                    return asdict(self._decode(payload))
                except msgspec.ValidationError:
                    pass  # most likely the payload has notes, which this decoder doesn't know
            notes.check_whole(payload, self._task)
            return self._reader.read(payload)
        except (msgspec.DecodeError, RecursionError) as error:
            message = f"The payload does not fit the arguments of task {self._task!r}: {error}"
            is_newer = str(error).startswith("Object contains unknown field")
            raise (UnknownArgument if is_newer else Abort)(message) from None

    def decode_keys(self, payload: str) -> dict[str, Any]:
        """The part of `decode` that holds keys, or nothing if the payload doesn't fit."""
        try:
            return asdict(self._reader.decode_keys(payload))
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

    def from_json(self, name: str, value: object) -> object:
        """The argument that a JSON value stands for, or else the value, for `snapshot` to judge."""
        try:
            text = jsonb.encode(value, self._max_size, is_argument=True)
            return value if name in self.references else self._reader.rebuild(name, text)
        except (jsonb.Unstorable, msgspec.ValidationError):
            return value

    def digest(self, payload: bytes) -> str:
        """The same for equal arguments, whatever their order and whether defaults are spelled."""
        arguments, noted = self._reader.read_without_notes(payload)
        surprises = {}
        if may_hold_models(arguments):
            for name, value in (self._reader.read(payload) if noted else arguments).items():
                default = self.parameters[name].default if name in self.parameters else None
                if value is not default:
                    found = surprises_in(value)
                    if found != (surprises_in(default) if value == default else {}):
                        surprises[name] = found
        given = {
            name: value
            for name, value in arguments.items()
            if name not in self.parameters
            or value != self.parameters[name].default
            or chosen_members(noted.get(name, {}))
        }
        return digest(given, noted, surprises)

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
        else:
            for name in arguments:
                if not isinstance(name, str):
                    raise self.refusal(name, "needs a name that is a str")
            if LEFT_OUT in arguments:
                raise self.refusal(LEFT_OUT, "has a reserved name. Pass such keys inside a dict")
        for name in self._required - arguments.keys():
            raise self.refusal(name, "is missing")

    def _states(self, name: str, value: object) -> list[InstanceState[Any]] | None:
        try:
            return self.references[name].states(value)
        except TypeError as error:
            raise self.refusal(name, str(error)) from None

    def _encode(self, values: dict[str, object]) -> bytes:
        try:
            encoded = jsonb.encode(values, self._max_size, is_argument=True)
        except jsonb.Unstorable as error:
            raise self._blame(values, error) from None
        safe = self._safe_types
        if not (unsure := [k for k, v in values.items() if type(v) not in safe.get(k, ())]):
            return encoded
        texts = fields(encoded)
        noted = {k: note for k in unsure if (note := self._note(k, values[k], texts[k]))}
        if not noted and NOTES not in values:
            return encoded
        encoded = notes.attach(texts, noted)
        if len(encoded) > self._max_size:
            raise ArgumentError(
                f"The payload of task {self._task!r} takes {len(encoded):,} bytes with its notes "
                f"on time zones and types, over the {self._max_size:,} allowed{_TOO_LARGE}"
            )
        return encoded

    def _note(self, name: str, value: object, text: msgspec.Raw) -> Note:
        try:
            return self._reader.note_for(name, value, text)
        except exact.Changed as change:
            raise self.refusal(name, str(change)) from None
        except (msgspec.DecodeError, TypeError) as error:
            raise self._mismatch(name, value, error) from None

    def _blame(self, values: dict[str, object], error: jsonb.Unstorable) -> ArgumentError:
        def explain(problem: jsonb.Unstorable) -> str:
            return f"{problem}{_TOO_LARGE if isinstance(problem, jsonb.TooLarge) else ''}"

        for name, value in values.items():
            try:
                jsonb.encode({name: value}, self._max_size, is_argument=True)
            except jsonb.Unstorable as problem:
                return self.refusal(name, explain(problem))
        return ArgumentError(f"The payload of task {self._task!r} {explain(error)}")

    def _mismatch(self, name: str, value: object, error: Exception) -> ArgumentError:
        if value is None:
            return self.refusal(
                name,
                "is None, which its annotation does not allow. If it is the id of an object that "
                "has not been saved yet, pass the object itself, or call session.flush() first",
            )
        problem, found, path = str(error).rpartition(" - at `$")
        name, problem = (name + path.rstrip("`"), problem) if found else (name, path)
        return self.refusal(
            name, f"does not fit its annotation: {problem}. Convert it, or change the annotation"
        )
