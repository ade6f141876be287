"""What the gateway and the monitor share: unprivileged processes beside the daemon, which die with it."""
