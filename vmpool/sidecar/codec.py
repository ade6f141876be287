"""Turns messages into values that msgpack can carry, and back.

A message is a dataclass whose fields are plain data: numbers, strings, lists, dicts and TypedDicts. It
travels as its class's name and then its fields, in order. Both ends always run the same version of vmpool.
"""

from dataclasses import fields
from types import GenericAlias
from typing import Any, Generic, TypeVar, get_args

Message = TypeVar("Message")


def encode(message: object) -> list[Any]:
    """Returns a message as a list of its class's name and its fields."""
    return [type(message).__name__, *vars(message).values()]


class Decoder(Generic[Message]):
    """A decoder rebuilds messages from a sender that it trusts. `union` is the union of their classes."""

    def __init__(self, union: object) -> None:
        self._classes: dict[str, Any] = {cls.__name__: cls for cls in get_args(union)}

    def decode(self, encoded: Any) -> Message:
        """Returns the message that `encode` was given."""
        name, *values = encoded
        message: Message = self._classes[name](*values)
        return message


class ValidatingDecoder(Decoder[Message]):
    """This decoder checks each field's type, for a sender that hostile input may have taken over."""

    def __init__(self, union: object) -> None:
        # Only the daemon validates. The import would cost each sidecar about 0.1 s and 10 MiB.
        from pydantic import TypeAdapter

        super().__init__(union)
        self._validators: dict[str, TypeAdapter[Any]] = {}
        for name, cls in self._classes.items():
            fields_as_tuple: Any = GenericAlias(tuple, tuple(field.type for field in fields(cls)))
            self._validators[name] = TypeAdapter(fields_as_tuple)

    def decode(self, encoded: Any) -> Message:
        """Returns the message that `encode` was given. Raises ValueError for a malformed one."""
        match encoded:
            case [str(name), *values] if name in self._validators:
                checked = self._validators[name].validate_python(tuple(values), strict=True)
                return super().decode([name, *checked])
        raise ValueError("not a known message")
