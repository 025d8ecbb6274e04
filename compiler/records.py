"""The base of every dataclass that is stored, reported or sent as JSON."""

from functools import cache
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    """Pydantic is imported here, on first use, because the children that build and measure never need it."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def to_json(kind: Any, value: Any) -> Any:
    """`kind` is any annotation, such as tuple[Finding, ...]."""
    return _adapter(kind).dump_python(value, mode="json")


def from_json(kind: Any, data: object) -> Any:
    """Raises pydantic's ValidationError, which is a ValueError."""
    return _adapter(kind).validate_python(data)


class Record:
    """A dataclass whose annotations define its JSON, and its schema in the API.

    Reading drops unknown keys and fills in defaults. So a released record may gain a field that has a default, but
    its other fields keep their names and types.
    """

    __pydantic_config__ = {"json_schema_serialization_defaults_required": True}

    def to_json(self) -> dict[str, Any]:
        return to_json(type(self), self)

    @classmethod
    def from_json(cls, data: object) -> Self:
        return from_json(cls, data)
