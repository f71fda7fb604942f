"""Pydantic models. They store themselves; Pydantic is imported only by the user."""

import sys
from typing import Any

from stepwell.values.containers import ANY
from stepwell.values.records import EMPTY_FACTORIES, Record
from stepwell.values.shape import Json, Misfit, calling
from stepwell.values.text import dumps


def is_model(cls: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def has_own_form(cls: Any) -> bool:
    """Whether the model's JSON may be anything but an object of its fields."""
    return bool(cls.__pydantic_root_model__ or cls.__pydantic_decorators__.model_serializers)


def has_own_field_form(cls: Any, name: str) -> bool:
    """Whether the field's JSON may differ from what its annotation says."""
    serializers = cls.__pydantic_decorators__.field_serializers.values()
    return any({name, "*"} & set(serializer.info.fields) for serializer in serializers) or any(
        hasattr(extra, "__get_pydantic_core_schema__") for extra in cls.model_fields[name].metadata
    )


def dump_model(model: Any) -> Json:
    return model.model_dump(mode="json", round_trip=True, by_alias=False, warnings="error")


def load_model(cls: Any, stored: Json) -> Any:
    return cls.model_validate_json(dumps(stored), by_name=True, by_alias=False)


class Model(Record):
    """`fields` describes only what guards and senders can rely on; the rest of it is `Any`."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls.__name__)
        self.cls = cls
        self.open = cls.model_config.get("extra") == "allow"
        self.optional = {name for name, field in cls.model_fields.items() if field.exclude}

    def _constant_defaults(self) -> dict[str, Any]:
        return {
            name: field.get_default(call_default_factory=True)
            for name, field in self.cls.model_fields.items()
            if not field.is_required() and field.default_factory in (None, *EMPTY_FACTORIES)
        }

    def _encode_default(self, name: str, value: Any) -> Json:
        return self.fields[name].encode(list(value) if type(value) is tuple else value)

    def encode(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.misfit(value)
        stored = ANY.encode(calling(dump_model, value))
        self.check(stored)
        back = self.decode(stored)
        if back != value:
            differing = [name for name, field in value if getattr(back, name, None) != field]
            misfit = Misfit(f"{self.name} does not come back from its own JSON as it was")
            raise misfit.within(f".{differing[0]}") if differing else misfit
        return stored

    def decode(self, stored: Json) -> Any:
        return calling(lambda stored: load_model(self.cls, stored), stored)
