"""The part of recording that runs in the script's own process."""
