"""Parses YAML and JSON files, and loads the configuration file."""

import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from .channel_settings import find_secrets
from .config.models import ClientConfig, Config
from .errors import ConfigError, ReachError
from .security.redaction import register_secrets

_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_DECIMAL_INTEGER_PATTERN = re.compile(r"-?(0|[1-9]\d*)")
# Characters that pasted text often has near a syntax error, and that the parser's message does not mention.
_HINTS_BY_CHARACTERS = {
    b"```": "remove the lines with ```",
    b"\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "there is a no-break space on or just above this line; use an ASCII space",
    "\N{FULLWIDTH COLON}".encode(): "there is a full-width colon on or just above this line; use an ASCII colon",
}


class _VerbatimConstructor(SafeConstructor):
    """Keeps dates, and numbers such as +4915112345 or 007, as strings."""

    def construct_integer(self, node: Any) -> int | str:
        return int(node.value) if _DECIMAL_INTEGER_PATTERN.fullmatch(node.value) else str(node.value)


_VerbatimConstructor.add_constructor("tag:yaml.org,2002:int", _VerbatimConstructor.construct_integer)
_VerbatimConstructor.add_constructor("tag:yaml.org,2002:timestamp", _VerbatimConstructor.construct_yaml_str)


def parse_yaml(raw: bytes, source_name: str, error_type: type[ReachError]) -> Any:
    """Return the YAML or JSON document `raw`, or raise `error_type` with `source_name` and the line number."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _VerbatimConstructor
    try:
        return yaml.load(raw)
    except MarkedYAMLError as error:
        # The library's message quotes the line, and both values of a duplicate key. They can be secrets.
        problem = str(error.problem).partition(" with value")[0]
        first_line = min(mark.line for mark in (error.context_mark, error.problem_mark) if mark)
        excerpt = b"\n".join(raw.splitlines()[max(first_line - 1, 0) : error.problem_mark.line + 1])
        hint = next((f"; {text}" for characters, text in _HINTS_BY_CHARACTERS.items() if characters in excerpt), "")
        raise error_type(f"{source_name}, line {error.problem_mark.line + 1}: {problem}{hint}") from None
    except YAMLError:
        raise error_type(f"{source_name} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise error_type(f"{source_name} is nested too deeply") from None


def _expand_variables(value: Any, path: str = "") -> Any:
    """Expand `${NAME}` and `${NAME:-default}`. This follows parsing, so a variable cannot change the structure."""

    def get_variable(match: re.Match[str]) -> str:
        if (text := os.environ.get(match[1]) or match[2]) is None:
            raise ConfigError(f"{path}: the environment variable {match[1]} is not set; export it")
        return text.strip()

    if isinstance(value, dict):
        return {key: _expand_variables(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, f"{path}.{index}") for index, item in enumerate(value)]
    return _VARIABLE_PATTERN.sub(get_variable, value) if isinstance(value, str) else value


def read_sections(path: str | Path) -> dict[str, Any]:
    """Return the top-level sections of the file at `path`, with no variable expanded. Raises `ConfigError`."""
    try:
        sections = parse_yaml(Path(path).read_bytes(), str(path), ConfigError)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; `agent-reach init` writes one") from None
    if not isinstance(sections, dict):
        raise ConfigError(f"{path} contains no settings; `agent-reach init` writes an example")
    return sections


def parse_config(sections: dict[str, Any]) -> Config:
    """Expand and validate `sections`, and register their secrets for redaction. Raises `ConfigError`."""
    config = Config.parse(_expand_variables(sections), ConfigError)
    if errors := config.get_validation_errors():
        raise ConfigError("\n".join(errors))
    register_secrets(find_secrets(config))
    return config


def load_config(path: str | Path) -> Config:
    """Return the configuration in the file at `path`. Raises `ConfigError`."""
    config = parse_config(read_sections(path))
    config._source_path = Path(path)
    return config


def load_client_config(path: str | Path) -> ClientConfig:
    """Load only a client's sections from `path`, so an agent needs no other variables. Raises `ConfigError`."""
    sections = {name: section for name, section in read_sections(path).items() if name in ClientConfig.__fields__}
    return ClientConfig.parse(_expand_variables(sections), ConfigError)
