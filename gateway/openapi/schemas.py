"""Converts pydantic models and dataclasses to OpenAPI 3.0 schemas."""

from typing import Any

import msgspec

from ...core.fields import StrictModel

Schema = dict[str, Any]
_REF_PREFIX = "#/components/schemas/"
_NULL_SCHEMA = {"type": "null"}


def _make_nullable(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """OpenAPI 3.0 has no null type, and reads `nullable` only beside a `type`. So a `$ref` is inlined."""
    if reference := schema.get("$ref") or schema.get("allOf", [{}])[0].get("$ref"):
        return _make_nullable(definitions[reference.removeprefix(_REF_PREFIX)], definitions)
    if "anyOf" in schema:
        first, *others = schema["anyOf"]
        return schema | {"anyOf": [_make_nullable(first, definitions), *others]}
    nullable_enum = {"enum": [*schema["enum"], None], "type": "string"} if "enum" in schema else {}
    return schema | nullable_enum | {"nullable": True}


def _convert_to_openapi(node: Any, definitions: dict[str, Schema]) -> Any:
    """Convert a part of a JSON Schema from msgspec to OpenAPI 3.0."""
    if isinstance(node, list):
        return [_convert_to_openapi(child, definitions) for child in node]
    if not isinstance(node, dict):
        return node
    if _NULL_SCHEMA in (options := node.get("anyOf", [])):
        non_null = [option for option in options if option != _NULL_SCHEMA]
        node = _make_nullable(non_null[0] if len(non_null) == 1 else {"anyOf": non_null}, definitions)
    # A default of null would require `nullable`, and an empty `required` is not allowed.
    keywords = (item for item in node.items() if item not in (("default", None), ("required", [])))
    return {keyword: _convert_to_openapi(child, definitions) for keyword, child in keywords} or {"nullable": True}


def _allow_null_in_optional_fields(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Convert a schema from pydantic. `StrictModel` reads null as an omitted field."""
    schema = {keyword: value for keyword, value in schema.items() if keyword != "definitions" and value != []}
    properties = {}
    for name, field in schema.get("properties", {}).items():
        field = {keyword: value for keyword, value in field.items() if keyword not in ("title", "default")}
        if name not in schema.get("required", []):
            field = _allow_null_in_optional_fields(_make_nullable(field, definitions), definitions)
        properties[name] = field
    return schema | {"properties": properties} if properties else schema


class SchemaRegistry:
    """Builds schemas, and collects the named ones that they refer to in `schemas`."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}

    def build_response_schema(self, spec: Any) -> Schema:
        """Return the schema of `spec`: a type, a dict of specs for an object, or a tuple of specs for a union."""
        if isinstance(spec, tuple):
            return {"anyOf": [self.build_response_schema(option) for option in spec]}
        if isinstance(spec, dict):
            properties = {name: self.build_response_schema(field_spec) for name, field_spec in spec.items()}
            return {"type": "object", "properties": properties, "required": [*spec]}
        (schema,), definitions = msgspec.json.schema_components([spec], ref_template=_REF_PREFIX + "{name}")
        for name, definition in definitions.items():
            for field in definition.get("properties", {}).values():
                field.pop("default", None)
            self.schemas[name] = _convert_to_openapi(definition, definitions)
        return dict(_convert_to_openapi(schema, definitions))

    def build_model_schema(self, model: type[StrictModel], optional_fields: tuple[str, ...]) -> Schema:
        """Return the schema of the request body `model`, in which `optional_fields` are not required.

        Named schemas get the suffix `Input`, since some response types have the same names.
        """
        schema = model.schema(ref_template=_REF_PREFIX + "{model}Input")
        definitions = {f"{name}Input": definition for name, definition in schema.get("definitions", {}).items()}
        self.schemas |= {name: _allow_null_in_optional_fields(d, definitions) for name, d in definitions.items()}
        required = [name for name in schema.get("required", []) if name not in optional_fields]
        return _allow_null_in_optional_fields(schema | {"required": required}, definitions)
