"""What the host tells the agent about this sandbox, with `configure` and `network`."""


class Settings:
    sudo = False
    max_processes = 256
    saved_output_bytes = 64 << 20
    time_scale = 1.0

    def __init__(self) -> None:
        self.env: dict[str, str] = {}
        """What every program needs to use the network."""


settings = Settings()
