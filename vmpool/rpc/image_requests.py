"""Defines the requests on tenants' templates and volumes, and those of the workers that make them."""

from typing import Annotated

from pydantic import Field

from vmpool import limits
from vmpool.rpc.requests import (
    Count,
    DiskMib,
    Env,
    Log,
    Logged,
    MemoryMib,
    Name,
    Request,
    Word,
    bytes_up_to,
)

_Path = Annotated[str, Field(max_length=limits.MAX_PATH_BYTES)]
_Script = Annotated[str, Field(max_length=limits.MAX_CONTAINERFILE_BYTES)]
_Pair = Annotated[tuple[_Script, _Script], Field(strict=False)]
_Instruction = Annotated[tuple[Word, Word, _Script, list[_Pair]], Field(strict=False)]
_Logins = Annotated[dict[_Path, _Pair], Field(max_length=64)]
_Digest = Annotated[str, Field(pattern=r"^[0-9a-zA-Z]{1,128}$")]


class OnImage(Request):
    """Names a template or a volume of the caller's tenant."""

    name: Logged[Name]


class OnOwnedImage(Request):
    """Names a template or a volume. An admin writes another tenant's as TENANT/NAME."""

    name: Logged[Annotated[str, Field(max_length=256)]]


class Building(Request):
    """Holds the options that every build has."""

    logins: Annotated[_Logins | None, Log.NAMES] = None
    start: _Script | None = None
    ready: _Script | None = None
    no_cache: Logged[bool] = False


class BuildTemplate(OnImage, Building):
    """Asks for a Containerfile to be built. The upload is a tar file of its context."""

    containerfile: Annotated[bytes, bytes_up_to(limits.MAX_CONTAINERFILE_BYTES, allow_nul=True), Log.CODE]
    build_args: Annotated[Env | None, Log.NAMES] = None
    pool: Logged[str | None] = None
    memory_mib: Logged[MemoryMib | None] = None
    disk_mib: Logged[DiskMib | None] = None
    stream: bool = False


# Builds that no connection waits for


class OpenBuild(OnImage):
    """Announces a build, whose files and instructions follow in other calls."""

    min_vcpus: Logged[Count] = 0
    min_memory_mib: Logged[Count] = 0


class OnBuild(Request):
    """Names an announced build. Its id holds its node's tag, as a sandbox's does."""

    build: Logged[Word]


class UploadToBuild(OnBuild):
    """Announces a tar file, which fills one folder of a build's context."""

    folder: _Digest


class StartBuild(OnBuild, Building):
    """Gives an announced build its instructions."""

    instructions: Annotated[list[_Instruction], Field(max_length=limits.MAX_BUILD_STEPS)]


class ReadBuild(OnBuild):
    """Asks for a build's state, and its lines of output from `offset` on."""

    offset: Count = 0


# Of workers


class Definition(Request):
    """Holds a template's fields, some of which came from its image's author."""

    image: _Path
    user: Word
    workdir: _Path | None
    env: Env
    start: _Script | None
    start_user: Word | None
    start_once: bool
    ready: _Script | None
    warm_up: _Script | None
    containers: bool
    source: _Path
    saved_at: Annotated[float, Field(strict=False)]


class OnKey(Request):
    """Names an entry of the build cache."""

    key: _Digest


class StoreInCache(OnKey):
    """Asks for a file of the worker's to become an entry of the build cache."""

    file: _Path


class FindTemplate(Request):
    """Names a template as a FROM did."""

    name: Logged[str]


class CreateForBuild(Request):
    """Asks for a sandbox to run steps in, or for one that tries the result."""

    template: Definition
    is_the_result: Logged[bool] = False
