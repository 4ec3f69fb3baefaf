"""Sandboxed templates over JSON. Only the template determines the structure; values are never evaluated."""

from collections.abc import Callable, Mapping
from typing import Any


class TemplateError(ValueError):
    """A template is malformed, or references a missing value."""


def map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    """Return a copy of the JSON `value` with `transform` applied to each string, but not to keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def _map_templates(template: Any, escape: Callable[[Any], str] | None, transform: Callable[[Any], Any]) -> Any:
    """Replace each string in `template` that has Jinja syntax with `transform` of its compiled form."""
    import jinja2

    from .template_sandbox import compile_template  # Jinja is slow to import, and clients do not need it

    try:
        return map_strings(
            template, lambda text: transform(compile_template(text, escape)) if "{{" in text or "{%" in text else text
        )
    except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
        raise TemplateError(f"the template failed: {error}") from None


def validate_template(template: Any) -> None:
    """Raise `TemplateError` if a string in `template` does not compile."""
    _map_templates(template, None, bool)


def render_template(template: Any, values: Mapping[str, Any], escape: Callable[[Any], str] | None = None) -> Any:
    """Render each string in `template` with `values`. Raises `TemplateError`.

    A string that is a single `{{ expression }}` keeps the type of its value. With `escape`, every value passes through
    that function and the result is a string: use it for URLs and markup.
    """
    return _map_templates(template, escape, lambda render: render(values))


def get_by_path(data: Any, path: str) -> Any:
    """Return the value in `data` at a dotted `path` such as `case.items.0.id`, or None. `$` is `data` itself."""
    for name in [] if path == "$" else path.split("."):
        if isinstance(data, list) and name.isdecimal() and len(name) < 10 and int(name) < len(data):
            data = data[int(name)]
        elif isinstance(data, dict):
            data = data.get(name)
        else:
            return None
    return data
