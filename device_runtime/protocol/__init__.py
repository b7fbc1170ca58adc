"""What the host and a device say to each other."""
