"""The ways of reading a buffer. Each draws or lists ids, and has them gathered into a batch."""
