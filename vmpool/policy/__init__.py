"""What a sandbox may reach. Pure functions: nothing here opens a socket."""
