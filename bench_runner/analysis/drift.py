"""How far the times of two stored runs may differ by chance."""

DEFAULT_DRIFT = 0.3  # which suits a shared virtual machine
