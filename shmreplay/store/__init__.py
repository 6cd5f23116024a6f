"""One open block: its handles, adding and updating rows, recovery, pacing, holds and scans."""
