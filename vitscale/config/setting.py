"""How a recipe key is declared: its type, its meaning, and whether a resume may change it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.fields import FieldInfo

# fixed: a resume must keep the value. free: it may change, since it does not alter the result.
# resolved: it may change if it comes to the same thing, as with the path of a moved dataset.
OnResume = Literal["fixed", "free", "resolved"]


def setting(default: Any, meaning: str, on_resume: OnResume = "fixed") -> Any:
    """Declare a recipe key.

    The key reference, the JSON schema and the resume check are all derived from these.
    """
    return Field(default, description=meaning, json_schema_extra={"on_resume": on_resume})


def on_resume(field: FieldInfo) -> OnResume:
    extra: Any = field.json_schema_extra or {}
    return extra.get("on_resume", "fixed")


class Section(BaseModel):
    """A group of recipe keys. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def parse_resolution(value: Any) -> Any:
    """Parse 224, "224x320" or [224, 320] as (height, width)."""
    if isinstance(value, str):
        value = value.lower().split("x") if "x" in value.lower() else [value, value]
    return [value, value] if isinstance(value, int) else value


def parse_list(value: Any) -> Any:
    """Parse 5, "1,5" or [1, 5] as a list."""
    return value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()


def _written_as_counts(pattern: str, **lengths: int) -> WithJsonSchema:
    count = {"type": "integer", "minimum": 1}
    text, listed = {"type": "string", "pattern": pattern}, {"type": "array", "items": count}
    return WithJsonSchema({"anyOf": [count, text, listed | lengths]})


Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Resolution = Annotated[
    tuple[Count, Count],
    BeforeValidator(parse_resolution),
    _written_as_counts(r"^\d+([xX]\d+)?$", minItems=2, maxItems=2),
]
Counts = Annotated[
    tuple[Count, ...],
    BeforeValidator(parse_list),
    Field(min_length=1),
    _written_as_counts(r"^[\d, ]+$", minItems=1),
]
Word = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
