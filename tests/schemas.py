"""A schema with many of JSON Schema's keywords, all of whose answers are short."""

CATCH = {
    "type": "object",
    "properties": {
        "fish": {"type": "string", "maxLength": 12},
        "day": {"type": "string", "format": "date"},
        "boat": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "count": {"type": "integer", "minimum": -5, "maximum": 500},
        "ports": {"type": "array", "items": {"$ref": "#/$defs/port"}, "minItems": 1, "maxItems": 3},
        "sold": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["fish", "day", "boat", "count", "ports"],
    "additionalProperties": False,
    "$defs": {"port": {"enum": ["Brest", "Cork", "Å"]}},
}
