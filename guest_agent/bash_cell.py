"""Runs cells in one lasting bash, which keeps its variables, functions and directory.

bash cannot parse JSON, so a request is a length and a line of shell. Its replies are an interpreter's.
"""

import re
import shlex
from typing import Any

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# A cell is sourced, so that an interrupt can return from it. The reply is padded to the length before it.
# bash undoes the redirections around a cell, and with them whatever the cell did to those streams.
RUNNER = r"""
exec 203<&3 204>&4 205>&1 206>&2 3<&- 4>&-
trap 'RANDOM=$SRANDOM' PWR
while :; do
  trap : INT
  builtin read -r -u 203 __length || { (($? > 128)) && continue; exit 0; }
  LC_ALL=C builtin read -r -u 203 -N "$__length" __line
  trap 'return 130 2>/dev/null' INT
  builtin eval "$__line </dev/null >&205 2>&206 203<&- 204>&- 205>&- 206>&-"
  __status=$? __error=null
  trap : INT
  ((__status == 0)) || __error='{"kind":"exit","name":"exit","message":"'$__status'","exit_code":'$__status'}'
  builtin printf '\0\0\0\200\0\0\0\0%-128s' '{"type":"done","has_value":false,"error":'"$__error}" >&204
done
"""


def encode(header: dict[str, Any], source: bytes) -> bytes:
    """Turns a cell into the request that `RUNNER` reads."""
    env = header.get("env", {})
    assignments = (f"{name}={shlex.quote(env[name])} " for name in env if _VARIABLE.fullmatch(name))
    quoted = source.replace(b"\r\n", b"\n").replace(b"'", b"'\\''")
    line = b"%s. /dev/fd/9 9<<<'%s'" % ("".join(assignments).encode(), quoted)
    return b"%d\n%s" % (len(line), line)
