"""Named blocks of shared memory: their files, locks, header and layout."""
