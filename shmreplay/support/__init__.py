"""Small tools that know nothing of buffers: checks, waiting, warnings and nested values."""
