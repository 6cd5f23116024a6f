"""A lock-free shared-memory replay buffer for reinforcement learning."""
