"""Checks a setting's results against those of eager fp32."""
