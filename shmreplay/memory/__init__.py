"""Named blocks of shared memory: their files, locks and header. Only this package needs Linux."""
