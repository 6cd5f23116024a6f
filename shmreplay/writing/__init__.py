"""The way into a buffer: adding rows, and changing their priorities and mutable fields."""
