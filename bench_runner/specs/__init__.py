"""What each mode, benchmark, model source, data set, launcher and kind of device declares. No torch."""
