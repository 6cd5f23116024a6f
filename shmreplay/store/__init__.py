"""One open block: its handles, recovery, pacing, scans, and the tables that kernels read."""
