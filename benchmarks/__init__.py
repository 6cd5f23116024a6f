"""shmreplay beside cpprb, Stable-Baselines3, Tianshou and TorchRL: `python -m benchmarks`."""
