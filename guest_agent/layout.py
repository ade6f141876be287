"""Says where the agent's image appears in a guest, and how its Python is started."""

AGENT_DIR = "/.vmpool"
APP_DIR = f"{AGENT_DIR}/app"

# Through its own loader, so that no library of the template is used.
AGENT_PYTHON = [
    f"{AGENT_DIR}/lib/ld.so",
    "--library-path",
    f"{AGENT_DIR}/lib",
    f"{AGENT_DIR}/usr/bin/vmpool-agent",
    "-IS",
    "-Xutf8",
]

VSOCK_PORT = 52
TUNNEL_VSOCK_PORT = 53
EVENTS_VSOCK_PORT = 54
TUNNEL_DIR = f"{AGENT_DIR}/tunnel"
TUNNEL_FIFOS = ("to-guest", "from-guest")
PROXY_PORT = 61080
GUEST_ADDRESS = "192.168.241.2"
"""Of a microVM's network device."""
RESEED_SIGNAL = 30
"""SIGPWR, which Node.js can catch too, and which programs leave alone."""
SUDO_SOCKET = "\0vmpool-sudo"
UPLOAD_PREFIX = b".vmpool-"
"""Begins the name under which a file is written before it is renamed."""

READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "HOME", "OMP_", "OPENBLAS_", "MPL")
"""The beginnings of the variables that Python and its libraries read only once."""

PROGRAM_FILES = {"python": "main.py", "javascript": "main.js", "bash": "main.sh"}
"""The name that a batch's program has in its working directory, by language."""

# The parts that a display gains when a cell's caller asks for extracts.
TABLE_PART = "application/vnd.vmpool.table+json"
CHART_PART = "application/vnd.vmpool.chart+json"
MAX_VALUES = 200_000
"""Behind a table or a chart."""
JSON_PART = "application/vnd.vmpool.value+json"
"""The only part of the display that carries a cell's value to a caller who asked for it as data."""
PLOTLY_PART = "application/vnd.plotly.v1+json"
LAST_PART = "application/vnd.vmpool.role"
"""`value` for the display of the cell's last expression, else `display`."""


def agent_command(channel: str, containers: bool = False) -> list[str]:
    """Returns the command of the guest's first process. `channel` is `vsock` or `stdio`."""
    command = [*AGENT_PYTHON, f"{APP_DIR}/guest_agent", channel]
    if containers:
        command.append("containers")
    return command
