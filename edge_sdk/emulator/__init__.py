"""A fleet of devices on one machine, each running the bundle's own program."""
