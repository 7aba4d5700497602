"""Tab completion. To answer within a keystroke's time, it imports neither Hydra nor pydantic."""
