"""Compiles templates in Jinja's sandbox. It is separate from `templates` so that Jinja is imported on first use."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

_SINGLE_EXPRESSION_PATTERN = re.compile(r"\{\{((?:(?!\{\{|\}\}).)+)\}\}", re.DOTALL)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `payload.items` means the payload's field, not the method of a dict.
        if isinstance(obj, dict):
            return obj.get(attribute, self.undefined(obj=obj, name=attribute))
        return super().getattr(obj, attribute)


def _require_defined(value: Any) -> Any:
    return str(value) if isinstance(value, Undefined) else value  # str() raises, naming the undefined variable


@lru_cache(maxsize=1024)
def compile_template(text: str, escape: Callable[[Any], str] | None) -> Callable[[Mapping[str, Any]], Any]:
    """Return a function that renders `text`. Without `escape`, a single expression keeps the type of its value."""
    sandbox = _Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, finalize=escape)
    if not escape and (match := _SINGLE_EXPRESSION_PATTERN.fullmatch(text)):
        expression = sandbox.compile_expression(match[1], undefined_to_none=False)
        return lambda values: _require_defined(expression(values))
    return sandbox.from_string(text).render
