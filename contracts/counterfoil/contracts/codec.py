"""Converts between a model and its JSON, and verifies that the JSON is parsed as the model that was serialized."""

from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from counterfoil.contracts.comparison import Difference, find_difference
from counterfoil.contracts.core_schema import Schema, iterate_schemas
from counterfoil.contracts.errors import ContractError, Unreadable
from counterfoil.contracts.fingerprint import MAX_JSON_DEPTH, fingerprint
from counterfoil.contracts.numbers import NumberQuoter, has_exact_number_field

FROM_THE_WIRE = object()
"""The pydantic validation context of a message that is being read, not made."""

_FLAT_TYPES = frozenset({"model-fields", "default", "nullable", "function-after", "str", "int", "bool", "uuid", "date"})


class Codec:
    """The JSON conversions of one model class. Get it from `get_codec`."""

    def __init__(self, model: type[BaseModel]) -> None:
        if not model.__pydantic_complete__:
            model.model_rebuild()
        schema = model.__pydantic_core_schema__
        self._model = model
        self._to_json = model.__pydantic_serializer__.to_json
        self._validate_json = model.__pydantic_validator__.validate_json
        self._quoter = NumberQuoter(schema) if has_exact_number_field(schema) else None
        self._is_flat = _is_flat(schema) and model.model_config.get("extra") != "allow"

    def parse_json(self, data: bytes) -> Any:
        """Return the model, or raise `ValidationError`. A model's own validator can raise anything."""
        if self._quoter is not None:
            data = self._quoter.quote_numbers(data)
        return self._validate_json(data, context=FROM_THE_WIRE)

    def serialize_model(self, value: BaseModel) -> bytes:
        """Return the JSON of `value`, or raise `ContractError` unless `parse_json` turns it back into `value`."""
        try:
            data = self._to_json(value, by_alias=True, round_trip=True, warnings="error")
        except PydanticSerializationError:
            # pydantic's text would quote the value.
            raise ContractError(
                f"this {self._model.__name__} cannot be written as JSON: a field holds a value that is not of its"
                " type (model_copy and model_construct do not validate), or text that is not Unicode"
            ) from None
        # No schema proves that an instance is valid: model_copy, model_construct and defaults skip validation.
        if self._is_flat:
            try:
                if self._validate_json(data, context=FROM_THE_WIRE).__dict__ == value.__dict__:
                    return data
            except Exception:
                pass
        self.verify_round_trip(value, data)
        return data

    def verify_round_trip(self, value: BaseModel, data: bytes) -> None:
        """Raise `ContractError` unless a consumer reads `data` as `value`. The error quotes no part of the payload."""
        name = self._model.__name__
        # pydantic parses these, and a consumer rejects them earlier, when it computes the fingerprint.
        if b"NaN" in data or b"Infinity" in data or data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
            try:
                fingerprint(data)
            except Unreadable:
                raise ContractError(
                    f"this {name} holds an infinity or a NaN, or is nested more than {MAX_JSON_DEPTH} levels deep"
                ) from None
        try:
            difference = find_difference(value, self.parse_json(data))
        except ValidationError as error:
            raise ContractError(f"this {name} would be rejected on arrival: {self._format_errors(error)}") from None
        except Exception as error:
            raise ContractError(f"this {name} cannot be read back from its JSON: {type(error).__name__}") from None
        if difference is not None:
            raise ContractError(_format_difference(name, difference))

    def _format_errors(self, error: ValidationError) -> str:
        """Name only top-level fields and error types: a deeper location or a message can quote the payload."""
        names = {field.serialization_alias or name: name for name, field in self._model.model_fields.items()}
        descriptions = []
        for details in error.errors()[:10]:
            field_name = names.get(str(details["loc"][0])) if details["loc"] else None
            hint = " (an infinity or a NaN is written as null)" if details["input"] is None else ""
            descriptions.append(f"{field_name or 'its JSON'} fails validation with {details['type']}{hint}")
        return "; ".join(dict.fromkeys(descriptions))


@lru_cache(maxsize=4096)
def get_codec(model: type[BaseModel]) -> Codec:
    return Codec(model)


def _is_flat(schema: Schema) -> bool:
    """Return whether every field is a scalar that is not written as a float, and for which `==` is exact."""
    return schema["type"] == "model" and all(
        node["type"] in _FLAT_TYPES and "serialization" not in node for node in iterate_schemas(schema["schema"])
    )


def _format_difference(model_name: str, difference: Difference) -> str:
    path, sent_type, received_type = difference
    if sent_type is received_type:
        return (
            f"{model_name}{path} would arrive with another value:"
            " its validators, serializers and exclude_if must leave a valid value unchanged"
        )
    if sent_type is float and received_type is type(None):
        return f"{model_name}{path} holds an infinity or a NaN, which JSON would turn to null"
    return (
        f"{model_name}{path} is of type {sent_type.__name__} and would arrive as {received_type.__name__}:"
        " declare its exact type, and give the models of a union a discriminator"
    )
