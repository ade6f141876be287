"""Holds what the host tells the agent about this sandbox, with `configure` and `network`."""


class Settings:
    """Holds the sandbox's settings, with the defaults that apply until the host sends its own."""

    sudo: bool | None = False
    """None leaves it to the sandbox's owner."""
    owner_wants_sudo = False
    max_processes = 256
    memory_bytes = 1 << 60
    """Its share, where the kernel shows more: gVisor without root sees the whole host's."""
    saved_output_bytes = 64 << 20
    time_scale = 1.0
    user = "user"
    """As an image names it: a name or a number, perhaps with a group after a colon."""
    workdir: str | None = None
    """The template's."""
    chosen_workdir: str | None = None
    """What the sandbox's owner has put in its place."""
    connected = False
    confined = False
    """Whether it runs a batch's programs one after another, none of which may become root."""
    authority: str | None = None

    def __init__(self) -> None:
        self.template_env: dict[str, str] = {}
        self.network_env: dict[str, str] = {}

    @property
    def allows_sudo(self) -> bool:
        return not self.confined and (self.owner_wants_sudo if self.sudo is None else self.sudo)


settings = Settings()
