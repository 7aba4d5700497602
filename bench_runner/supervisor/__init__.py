"""Worker processes, their client, and the devices that they may use."""
