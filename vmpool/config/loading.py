"""Reads the configuration file, with errors that name the key and the fix."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from vmpool import paths
from vmpool.config.sections import Config
from vmpool.errors import HostError, host_error
from vmpool.text import decode_file, printable

_MAX_FILE_BYTES = 1 << 20


def load_config(path: str | None = None) -> Config:
    """Reads and validates `path`, or else the default file, which alone may be missing."""
    file = Path(path or paths.config_file())
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        if path or os.environ.get("VMPOOL_CONFIG"):
            raise HostError(f"The configuration file {file} does not exist. Check the path.") from None
        return Config()
    except OSError as error:
        raise host_error(error, "read the configuration") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise HostError(f"{file} is larger than 1 MiB, the limit for a configuration file. Check the path.")
    try:
        return Config.model_validate(tomllib.loads(decode_file(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HostError(f"{file}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise HostError(f"{file} is not valid TOML: {error}. Correct that line.") from None
    except ValidationError as error:
        problems = " ".join(_explain(dict(problem)) for problem in error.errors())
        raise HostError(f"{file}: {problems}") from None


def _explain(problem: dict[str, Any]) -> str:
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    key = printable(".".join(location))
    if problem["type"] == "extra_forbidden":
        known = _keys_of(location[:-1])
        close = difflib.get_close_matches(location[-1].lower(), known, n=1)
        if location[0] == "secrets" and location[-1] == "value":
            fix = "A value stays out of this file: use value_file or value_env."
        elif close:
            fix = f"Did you mean {close[0]}?"
        else:
            fix = f"The keys there are {', '.join(known)}."
        return f"{key} is not a known key. {fix}"
    if problem["type"] in ("model_type", "dict_type"):
        example = {
            "pools": "pools.default",
            "secrets": "secrets.NAME",
            "tenants": "tenants.NAME",
            "rules": "rules.NAME",
        }.get(location[0], key)
        return f"{key} must be a table. Put its keys under a line such as [{example}]."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if not location:
        return f"{reason}."
    # Somebody may have pasted a secret's value where its source belongs.
    is_private = location[0] in ("secrets", "hosts") or key.startswith(
        ("monitor.webhook_url", "cluster.nats")
    )
    if isinstance(problem["input"], dict) or is_private:
        return f"{key}: {reason}."
    return f"{key} is {printable(repr(problem['input']), 80)}: {reason}."


def _keys_of(table: list[str]) -> list[str]:
    if not table:
        return list(Config.model_fields)
    annotation = Config.model_fields[table[0]].annotation
    section: Any = next(kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields"))
    return list(section.model_fields)
