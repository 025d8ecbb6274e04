"""A JSON column that holds one of the compiler's typed records."""

from typing import Any

from django.db import models
from django.db.models.fields.json import KeyTransform

from compiler import records
from tasks.storable import storable


class RecordField(models.JSONField):
    """`kind` is a record's class, or an annotation such as tuple[Finding, ...]. Lookups by key see plain JSON."""

    def __init__(self, kind: Any, **options: Any) -> None:
        self.kind = kind
        super().__init__(**options)

    def deconstruct(self) -> Any:
        """Migrations see a plain JSON column, so that they go on working when the compiler's classes change."""
        name, _, args, options = super().deconstruct()
        options.pop("default", None)
        return name, "django.db.models.JSONField", args, options

    def clone(self) -> Any:
        return models.JSONField(**self.deconstruct()[3])

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        data = super().from_db_value(value, expression, connection)
        return data if data is None or isinstance(expression, KeyTransform) else records.from_json(self.kind, data)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        plain = value is None or hasattr(value, "as_sql")
        return super().get_db_prep_save(value if plain else storable(records.to_json(self.kind, value)), connection)

    def value_to_string(self, obj: models.Model) -> Any:
        """For `dumpdata`."""
        value = self.value_from_object(obj)
        return None if value is None else records.to_json(self.kind, value)

    def to_python(self, value: Any) -> Any:
        """For `loaddata`."""
        return None if value is None else records.from_json(self.kind, value)


def record_field(kind: Any, **options: Any) -> Any:
    """Typed as Any, so that a model can declare the attribute with the record's own type."""
    return RecordField(kind, **options)
