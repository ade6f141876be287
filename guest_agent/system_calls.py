"""Lists the system calls that the monitor hears of, by number. Both runtimes go by this."""

_NUMBERS: dict[str, tuple[int | None, int | None]] = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "execve": (59, 221),
    "execveat": (322, 281),
    "connect": (42, 203),
    "clone": (56, 220),
    "fork": (57, None),
    "vfork": (58, None),
    "ptrace": (101, 117),
    "mount": (165, 40),
    "umount2": (166, 39),
    "pivot_root": (155, 41),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fsmount": (432, 432),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    "unshare": (272, 97),
    "setns": (308, 268),
    "init_module": (175, 105),
    "finit_module": (313, 273),
    "delete_module": (176, 106),
    "kexec_load": (246, 104),
    "bpf": (321, 280),
}
WATCHED = {
    machine: {number: name for name, numbers in _NUMBERS.items() if (number := numbers[column]) is not None}
    for column, machine in enumerate(("x86_64", "aarch64"))
}
OPENS = ("open", "creat", "openat", "openat2")
STARTS = ("execve", "execveat")
FORKS = ("clone", "fork", "vfork")
