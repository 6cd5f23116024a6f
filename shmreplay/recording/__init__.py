"""Recording environments: their spaces, and one adapter for each way of resetting."""
