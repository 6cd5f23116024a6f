"""Named blocks of shared memory: their files, locks and header, and all that needs Linux."""
