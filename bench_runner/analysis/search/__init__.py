"""The parts that `analysis.tuning` decides by."""
