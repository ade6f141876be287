"""Holds the fixed limits on a caller's input. docs/limits.md lists them."""

MAX_CODE_BYTES = 8 << 20
MAX_STDIN_BYTES = 32 << 20
"""In a program, together with its files."""
MAX_PROGRAM_FILES = 1000
MAX_FOUND = 100_000
"""Of the sandboxes that one search of a node's audit log returns."""
MAX_ENV_BYTES = 100 << 10
MAX_LABELS = 64
MAX_PATH_BYTES = 4095
DEFAULT_OUTPUT_BYTES = 8 << 20
MAX_OUTPUT_BYTES = 32 << 20
MAX_FILE_BYTES = 4 << 30
MAX_READ_BYTES = 1 << 30
"""Of a file that is read into the caller's memory."""
MAX_ENTRIES = 200_000
MAX_REQUEST_BYTES = MAX_CODE_BYTES + MAX_STDIN_BYTES + (1 << 20)
MAX_RULES = 1000
"""In one `allow` or `deny`, with its named lists filled in."""
MAX_URLS = 64
MAX_KEYS = 64
"""Of one sandbox: one for each token that connected to it."""
MAX_FORKS = 100
MAX_MINTED_TOKENS = 10_000
"""Of one tenant, at one time."""
MAX_MINTED_TTL_S = 86_400
MAX_TOKEN_BYTES = 16 << 10
MAX_BODY_BYTES = 2 * MAX_CODE_BYTES
"""Of a request over HTTP that is no upload."""
MAX_VALUES = 10_000
"""Of one request, counting the names in its maps."""
MAX_DEPTH = 32
SMALL_REQUEST_BYTES = 64 << 10
"""A request up to this size never waits for room."""
MAX_ARRIVING_BYTES = 48 << 20
"""Of one tenant's larger requests, until each has been read whole."""
MAX_UNREAD_BYTES = 32 << 20
"""Of one tenant's output, before its connections that do not read are closed."""
MAX_UNUSED_CONNECTIONS = 2048
"""Of each kind: those that have shown no token yet, and those between two requests."""
MAX_MCP_SESSIONS = 500
"""Of one tenant."""
MAX_RULE_CHARACTERS = 300
MAX_TOKEN_LABEL_BYTES = 8 << 10
MAX_CONTAINERFILE_BYTES = 1 << 20
MAX_BUILD_STEPS = 1000
MAX_VOLUMES = 8
"""Of one sandbox."""
MAX_TENANT_IMAGES = 10_000
"""Of one tenant's templates and volumes together."""
MAX_OPEN_BUILDS = 128
"""Of one tenant, including those that wait."""
MAX_ARCHIVE_ENTRIES = 1_000_000
MAX_ARCHIVE_DEPTH = 200
