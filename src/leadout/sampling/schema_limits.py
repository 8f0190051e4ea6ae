"""Refusing a JSON schema that would take too long to compile, before it is compiled.

llguidance's time grows with the square of an object's properties, and cannot be interrupted.
"""

from leadout.errors import RequestError
from leadout.sampling.depth_limits import check_schema_depth

MAX_PROPERTIES = 5000
# In one object. Every one of them may come next, so they also slow each token.
MAX_OPTIONAL_PROPERTIES = 600


def check_schema(schema: object) -> int:
    """Returns the number of properties in all of its objects."""
    total, pending = 0, [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            listed, properties = node.get("required"), node.get("properties")
            listed = listed if isinstance(listed, list) else []
            # A required name is a property, whether or not it is declared.
            required = {key for key in listed if isinstance(key, str)}
            optional = properties.keys() - required if isinstance(properties, dict) else set()
            if len(optional) > MAX_OPTIONAL_PROPERTIES:
                raise RequestError(
                    f"an object of the schema has {len(optional):,} optional properties, and "
                    f"at most {MAX_OPTIONAL_PROPERTIES} can be enforced; require or drop some"
                )
            total += len(required) + len(optional)
    if total > MAX_PROPERTIES:
        raise RequestError(
            f"the schema has {total:,} properties, and at most {MAX_PROPERTIES:,} can be enforced"
        )
    check_schema_depth(schema)
    return total
