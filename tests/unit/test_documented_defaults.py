import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from vmpool.config import Config

CHECKOUT = Path(__file__).parents[2]
FIELDS = {
    (section, key): field
    for section, table in Config.model_fields.items()
    for kind in (table.annotation, *get_args(table.annotation))
    for key, field in getattr(kind, "model_fields", {}).items()
}


def documented_default(section, key):
    parts = (CHECKOUT / "docs/configuration.md").read_text().split("\n## ")
    (part,) = (part for part in parts if re.match(rf".*`\[{section}[.\]]", part))
    (cell,) = re.findall(rf"^\|[^|]*`(?:{section}\.)?{key}`[^|]*\|([^|]*)\|", part, re.MULTILINE)
    return cell.strip().strip("`")


@pytest.mark.parametrize(("section", "key"), FIELDS)
def test_the_reference_gives_each_keys_default(section, key):
    field, shown = FIELDS[section, key], documented_default(section, key)
    assert (shown == "required") == field.is_required()
    try:
        value = tomllib.loads(f"value = {shown}")["value"]
    except tomllib.TOMLDecodeError:
        # Words may describe only a default that is absent, or that depends on the host.
        assert field.is_required() or field.default_factory or field.default in (None, [])
    else:
        assert value == field.default


def test_the_services_configuration_shows_the_defaults():
    text = (CHECKOUT / "deploy/systemd/vmpool.toml").read_text().replace("$accept", "false")
    tables = tomllib.loads(re.sub(r"^#(?=[\w\[])", "", text, flags=re.MULTILINE))
    tables["pools"] = tables["pools"]["default"]
    del tables["pools"]["runtime"]
    shown = {(section, key): value for section, table in tables.items() for key, value in table.items()}
    with_defaults = [name for name in shown if not FIELDS[name].is_required() and FIELDS[name].default]
    assert ("pools", "memory_mib") in with_defaults
    for name in with_defaults:
        assert shown[name] == FIELDS[name].default, name
