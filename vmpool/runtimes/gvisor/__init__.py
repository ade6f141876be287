"""gVisor, through runsc."""
