"""What the host tells the agent about this sandbox, with the operation `configure`."""


class Settings:
    sudo = False
    max_processes = 256
    saved_output_bytes = 64 << 20
    time_scale = 1.0


settings = Settings()
