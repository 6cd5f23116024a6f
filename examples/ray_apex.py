"""Ape-X on CartPole, with collectors on the machines of a Ray cluster and one learner."""

import argparse
import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import shmreplay as sr

ENVS = 4  # In each collector.
EPSILON = np.geomspace(0.4, 0.02, ENVS)  # Each env explores at a rate of its own.
SCALE = np.array([2.0, 2.0, 10.0, 2.0], np.float32)  # Brings the pole's angle up to the rest.
PIECE = 256  # The most rows that a node sends at a time.
NODE_CAPACITY = 2 * PIECE  # The most that wait there.
CAPACITY = 50_000
MIN_SIZE = 1_000
SAMPLES_PER_INSERT = 16
BATCH_SIZE = 128
N_STEP = 5
GAMMA = 0.99
SYNC_EVERY = 50
EVALUATE_EVERY = 250
TARGET_RETURN = 475


def make_envs(count):
    envs = gym.make_vec("CartPole-v1", count)
    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs * SCALE)


class Network(nn.Module):
    """A dueling Q-network."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
        )

    def forward(self, obs):
        value, advantages = self.layers(obs).split([1, 2], 1)
        return 10 * value + advantages - advantages.mean(1, keepdim=True)


@torch.no_grad()
def greedy(network, obs):
    return network(torch.from_numpy(obs)).argmax(1).numpy()


def collect(collector, buffer, weights):
    torch.set_num_threads(1)
    rng = np.random.default_rng(collector.seed)
    network = Network()
    recorder = sr.Recorder(buffer, make_envs(ENVS))
    obs, _ = recorder.reset(seed=collector.seed)
    while True:
        weights.pull(network)
        explores = rng.random(ENVS) < EPSILON
        action = np.where(explores, rng.integers(2, size=ENVS), greedy(network, obs))
        obs, *_ = recorder.step(action)  # Waits here rather than overwrite an unsent row.


class Node:
    """A Ray actor that runs collectors on its machine, into a small buffer of its own."""

    def __init__(self, count):
        self.count, self.collectors = count, None
        self.stack = contextlib.ExitStack()
        # Without priorities here, new rows get the learner's largest.
        buffer = sr.ReplayBuffer(NODE_CAPACITY, sr.fields_for(make_envs(ENVS)))
        self.buffer = self.stack.enter_context(buffer)
        self.reader = self.stack.enter_context(buffer.reader())

    def start(self, parameters, seed):
        self.weights = self.stack.enter_context(sr.SharedWeights(parameters))
        collectors = sr.Collectors(collect, self.count, args=(self.buffer, self.weights), seed=seed)
        # Started in the main thread, they would raise their errors there, inside Ray's own code.
        with ThreadPoolExecutor(1) as thread:
            self.collectors = thread.submit(self.stack.enter_context, collectors).result()

    def exchange(self, parameters, seed):
        """Takes the learner's weights, and returns the next piece, or None if there is none yet."""
        if self.collectors is None:  # Not in __init__, which a restart repeats with old arguments.
            self.start(parameters, seed)
        self.weights.publish(parameters)
        with contextlib.suppress(TimeoutError):
            self.collectors.join(0)  # Raises a collector's error, which Ray brings to the learner.
        return self.reader.export(PIECE, timeout=1.0)

    def close(self):
        self.stack.close()


def pieces_from(nodes, network, rng):
    """Yields each node's pieces in order. One request at a time for each bounds the memory."""
    requests = {}

    def ask(node):
        parameters = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        requests[node.exchange.remote(parameters, int(rng.integers(2**32)))] = node

    for node in nodes:
        ask(node)
    while True:
        (answered,), _ = ray.wait(list(requests))  # The oldest that is ready, so nodes take turns.
        piece = ray.get(answered)
        ask(requests.pop(answered))
        if piece:
            yield piece


def td_errors(network, target, batch):
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best).squeeze(1)
    taken = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return batch["reward"] + batch.discount * future - taken


def evaluate(network, seed, episodes=100):
    envs = make_envs(episodes)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(network, obs))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(network, buffer, pieces, args):
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    steps = 0
    for update in range(1, args.updates + 1):
        # Takes only the rows that it needs, so a slow learner holds the nodes back.
        while steps < MIN_SIZE + update * BATCH_SIZE / SAMPLES_PER_INSERT:
            steps += buffer.ingest(next(pieces))

        batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA).to("cpu")
        errors = td_errors(network, target, batch)
        optimizer.zero_grad()
        (batch.weights * errors**2).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, errors.abs())

        if update % SYNC_EVERY == 0:
            sr.hard_update(target, network)
        if update % EVALUATE_EVERY == 0 or update == args.updates:
            score = evaluate(network, seed=args.seed + update)
            print(f"update {update:6}  steps {steps:7}  return {score:5.1f}", flush=True)
            if score >= TARGET_RETURN:
                print(f"reached {TARGET_RETURN}")
                break


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=50_000, help="the most to make")
    parser.add_argument("--nodes", type=int, default=2, help="actors, spread over the machines")
    parser.add_argument("--collectors", type=int, default=1, help="for each, with a CPU apiece")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    network, fields = Network(), sr.fields_for(make_envs(ENVS))

    ray.init()  # Joins this machine's cluster, or else starts one.
    # Ray restarts an actor that dies, and repeats the request that it had not answered.
    actor = ray.remote(
        num_cpus=args.collectors, scheduling_strategy="SPREAD", max_restarts=10, max_task_retries=-1
    )(Node)
    nodes = [actor.remote(args.collectors) for _ in range(args.nodes)]
    with sr.ReplayBuffer(CAPACITY, fields, priority=sr.Proportional(), seed=args.seed) as buffer:
        learn(network, buffer, pieces_from(nodes, network, np.random.default_rng(args.seed)), args)
    ray.wait([node.close.remote() for node in nodes], num_returns=len(nodes), timeout=10)


if __name__ == "__main__":
    main()
