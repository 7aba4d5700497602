"""CTranslate2, which runs `generate`."""
