"""The learner's side: batches on a device, scaling and target networks."""
