"""Recognises a script that is only a program and plain arguments, as `make` does.

bash would just replace itself with that program, and takes longer to start than most programs take to run.
"""

import re

_PLAIN = re.compile(rb"[ \t]*[\w./+-]+(?:[ \t]+[\w./+,:@%=-]+)*[ \t\n]*")
# `true` and `false` are left out: with no arguments, their programs do the same.
_BASH_WORDS = (
    b". alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare "
    b"dirs disown do done echo elif else enable esac eval exec exit export fc fg fi for function getopts "
    b"hash help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray "
    b"readonly return select set shift shopt source suspend test then time times trap type typeset ulimit "
    b"umask unalias unset until wait while"
)
_NEEDS_BASH = frozenset(_BASH_WORDS.split())
_READ_BY_BASH = ("BASH", "SHELLOPTS", "SHLVL", "PWD", "OLDPWD", "POSIXLY_CORRECT")


def plain_argv(script: bytes, env: dict[str, str]) -> list[str] | None:
    """Returns a script's program and arguments, or None if it needs a shell."""
    if len(script) > 4096 or not _PLAIN.fullmatch(script):
        return None
    program, *arguments = script.split()
    if program in _NEEDS_BASH or (program in (b"true", b"false") and arguments):
        return None
    return None if any(name.startswith(_READ_BY_BASH) for name in env) else script.decode().split()
