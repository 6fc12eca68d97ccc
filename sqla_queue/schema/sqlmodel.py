"""SQLModel classes, which drop or refuse the attributes that are not their own fields."""

from typing import Any

from sqlalchemy import event
from sqlalchemy.orm.attributes import set_attribute


def admit_columns(model: Any, names: set[str]) -> None:
    """Let these columns be assigned, and be given to the constructor."""
    names, assign = names - model.model_fields.keys(), model.__setattr__

    def __setattr__(instance: object, name: str, value: object) -> None:
        (set_attribute if name in names else assign)(instance, name, value)

    @event.listens_for(model, "init")
    def take_keywords(instance: object, _: object, keywords: dict[str, Any]) -> None:
        for name in keywords.keys() & names:
            set_attribute(instance, name, keywords.pop(name))

    type.__setattr__(model, "__setattr__", __setattr__)
