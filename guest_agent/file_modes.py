"""Reads file modes as chmod takes them."""

import re

_CLAUSE = r"[ugoa]*(?:[-+=](?:[ugo]|[rwxXst]*))+"
MODE = re.compile(rf"0*[0-7]{{1,4}}|{_CLAUSE}(?:,{_CLAUSE})*")
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_PERMISSIONS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def changed_mode(mode: int, change: str, is_directory: bool) -> int:
    """Returns a mode after a change that matches `MODE`, such as `755` or `u+x,go=rX`. No umask applies."""
    if change.isdigit():
        return int(change, 8)
    for clause in change.split(","):
        classes, *actions = re.split(r"(?=[-+=])", clause)
        affected = 0
        for letter in classes or "a":
            affected |= _CLASSES[letter]
        for operator, *letters in map(list, actions):
            bits = 0
            for letter in letters:
                if letter in _SHIFTS:
                    bits |= (mode >> _SHIFTS[letter] & 0o7) * 0o111
                elif letter != "X":
                    bits |= _PERMISSIONS[letter]
                elif is_directory or mode & 0o111:
                    bits |= 0o111
            if operator == "=":
                mode &= ~affected
            mode = mode & ~(bits & affected) if operator == "-" else mode | bits & affected
    return mode
