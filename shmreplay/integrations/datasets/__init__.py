"""What `from_d4rl` and `from_minari` are made of. Nothing here is public."""
