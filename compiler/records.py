"""The base of every dataclass that is stored, reported or sent as JSON."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from pydantic import TypeAdapter

UNSTORED = {"exclude": True}  # the metadata of a field that is neither written to JSON nor read from it


class Opaque:
    """In `Annotated`, for an unstored field whose type has no JSON form."""

    @staticmethod
    def __get_pydantic_core_schema__(*_: object) -> dict[str, str]:
        return {"type": "any"}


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
    if (unstored := _unstored(kind)) and isinstance(data, dict):
        data = {name: value for name, value in data.items() if name not in unstored}
    return _adapter(kind).validate_python(data)


@cache
def _unstored(kind: Any) -> set[str]:
    return {one.name for one in fields(kind) if one.metadata == UNSTORED} if is_dataclass(kind) else set()


def explained(error: Exception) -> str:
    """The first thing that `from_json` found wrong, in one line."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg'].lower()}"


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
