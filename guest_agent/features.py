"""Lists the agent's operations with their arguments, for both ends.

A paused sandbox keeps its agent for good, so the host must know what each agent can do. An agent says so in
its greeting, and refuses anything else: a limit that it does not know must never be dropped in silence.
"""

from collections.abc import Mapping
from typing import Any

Features = Mapping[str, frozenset[str]]
"""The names of the arguments, by kind of operation."""

_ALWAYS = "timeout_s sent_ago_s source_bytes wants_sudo"
_OUTPUT = "keep_bytes stream save warm_up"
_CONTEXT = "language context must_exist"
_JOB = "job pid tag"
_PATH = "path user privileged details"

# This never changes: it is what an agent that speaks only version 1 of the protocol can do.
_VERSION_1 = {
    "configure": "name user workdir env sudo max_processes memory_bytes saved_output_bytes time_scale",
    "renew": "entropy clock_ns hostname",
    "settle": "flush",
    "network": "env authority resolver",
    "idle": "",
    "usage": "",
    "cell": f"{_OUTPUT} {_CONTEXT} env sandbox_env image_bytes extracts if_running",
    "command": f"{_OUTPUT} env sandbox_env cwd user terminal stdin argv tag",
    # This is only ever the `work` of a job.
    "watch": f"{_PATH} recursive with_entries ends_with_reader",
    "context.open": f"{_CONTEXT} cwd",
    "context.list": "",
    "context.restart": _CONTEXT,
    "context.close": _CONTEXT,
    "job.start": f"{_OUTPUT} work offset wait_s follow",
    "job.read": f"{_OUTPUT} {_JOB} offset wait_s follow until_output only",
    "job.list": "",
    "process.list": "",
    "job.stop": _JOB,
    "job.signal": f"{_JOB} signal",
    "job.write": f"{_JOB} close",
    "job.resize": f"{_JOB} columns rows",
    "file.read": f"{_PATH} while_moving offset length max_bytes",
    "file.write": f"{_PATH} while_moving mode size metadata",
    "file.stat": _PATH,
    "file.list": f"{_PATH} recursive depth first max_entries",
    "file.make_directory": f"{_PATH} must_be_new",
    "file.make_symlink": f"{_PATH} target",
    "file.move": f"{_PATH} destination",
    "file.remove": f"{_PATH} recursive",
}
# A new operation, argument or language goes here.
_SINCE_VERSION_1 = {
    "configure": "volumes",
    "renew": "slew",
    "cell": "preloaded json language=typescript",
    **dict.fromkeys(("context.open", "context.restart", "context.close"), "language=typescript"),
    "job.start": "foreground readable",
    "job.read": "readable",
    "file.set_workdir": _PATH,
    "program.confine": "sandbox_env",
    "program.run": "language env sandbox_env memory_bytes keep_bytes",
    "program.time_out": "after_s",
}


def _join(*tables: dict[str, str]) -> Features:
    features: dict[str, frozenset[str]] = {}
    for table in tables:
        for kind, names in table.items():
            features[kind] = features.get(kind, frozenset(_ALWAYS.split())) | frozenset(names.split())
    return features


OF_VERSION_1 = _join(_VERSION_1)
CURRENT = _join(_VERSION_1, _SINCE_VERSION_1)


def first_unknown(features: Features, kind: str, arguments: Mapping[str, Any]) -> str | None:
    """Names the operation or an argument that `features` lacks, also in the work of a job."""
    if kind not in features:
        return f"the operation {kind!r}"
    if unknown := arguments.keys() - features[kind]:
        return f"the argument {min(unknown)!r} of {kind!r}"
    if arguments.get("language") == "typescript" and "language=typescript" not in features[kind]:
        return "TypeScript"
    if kind == "job.start":
        work = dict(arguments["work"])
        return first_unknown(features, work.pop("kind"), work)
    return None
