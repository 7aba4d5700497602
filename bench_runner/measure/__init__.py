"""The method: sampling, pairing, verification and telemetry."""
