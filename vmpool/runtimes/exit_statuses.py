"""Says what the exit status of a machine's process means, for each runtime."""

EXIT_MEANINGS: dict[tuple[str, int | None], str] = {
    ("firecracker", 0): "the guest's kernel panicked or rebooted",
    ("firecracker", 1): "an error in KVM or in a device",
    ("firecracker", 148): "a system call that its seccomp filter forbids",
    ("firecracker", 149): "SIGBUS, as when the file behind its memory is cut short or unreadable",
    ("firecracker", 150): "SIGSEGV",
    ("firecracker", 151): "SIGXFSZ, a file past its size limit",
    ("firecracker", 157): "SIGILL",
    ("gvisor", 2): "gVisor's kernel panicked",
}
