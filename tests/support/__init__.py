"""What the tests share: rows, a naive model, envs, child processes and stand-ins."""
