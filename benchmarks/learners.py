"""Real gradient steps, so that a benchmark can see how much of a transfer hides behind them."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

ACTIONS = 6
GAMMA = 0.99

Tensors = Mapping[str, torch.Tensor]


class Learner:
    """A TD step with a target network: DQN's network on stacks, or else a two-layer critic."""

    def __init__(self, obs_shape: tuple[int, ...], device: torch.device) -> None:
        torch.manual_seed(0)
        self._sees_images = len(obs_shape) == 3
        network = _dqn(obs_shape[0]) if self._sees_images else _critic(obs_shape[0] + ACTIONS)
        self._online = network.to(device)
        self._target = copy.deepcopy(self._online)
        self._optimizer = torch.optim.Adam(self._online.parameters(), 1e-4)

    def step(self, batch: Tensors, weights: torch.Tensor) -> torch.Tensor:
        """Queue one step, without waiting for the device. Return the new priorities."""
        obs, action, next_obs = batch["obs"], batch["action"], batch["next_obs"]
        if self._sees_images:
            value = self._online(obs / 255).gather(1, action[:, None])[:, 0]
            with torch.no_grad():
                following = self._target(next_obs / 255).amax(1)
        else:
            value = self._online(torch.cat([obs, action], 1))[:, 0]
            with torch.no_grad():
                following = self._target(torch.cat([next_obs, action], 1))[:, 0]
        error = batch["reward"] + GAMMA * ~batch["terminated"] * following - value
        self._optimizer.zero_grad()
        (weights * error**2).mean().backward()
        self._optimizer.step()
        return error.detach().abs()


def _dqn(stack: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(stack, 32, 8, 4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        nn.Linear(512, ACTIONS),
    )


def _critic(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
    )
