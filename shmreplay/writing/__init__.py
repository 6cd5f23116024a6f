"""The way into a buffer: from the values of a call to the kernel that writes rows."""
