"""The collectors' side: processes, environments and their spaces. Imports no torch."""
