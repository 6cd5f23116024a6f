"""Ape-X on Atari: collectors play into shared memory while a prioritized double DQN learns."""

import argparse
import collections
import contextlib
import copy
import csv
import math
import os
import secrets
import time
from pathlib import Path

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import nn

import shmreplay as sr

CAPACITY = 100_000
ENVS = 8  # In each collector.
EPSILON = np.geomspace(0.1, 0.005, ENVS)  # Each env explores at a rate of its own.
EXPLORING_UPDATES = 5_000  # Over these, every env's rate falls from 1 to its own.
N_STEP = 5
GAMMA = 0.99
SAMPLES_PER_ROW = 4
LEARNING_RATE = 5e-4
PUBLISH_EVERY = 20
SYNC_EVERY = 250
STALL_SECONDS = 60  # A collector that is stuck for this long is restarted.
REPORT_SECONDS = 2.0
MOST_REPORTS = 300  # A long run reports less often.
RECENT_GAMES = 20

# What each report shows, and in which format. The curve has the same columns.
COLUMNS = {
    "seconds": ".0f",
    "steps": ",",
    "updates": ",",
    "rows in/s": ",.0f",
    "rows out/s": ",.0f",
    "fill": ".1%",
    "MB": ",.0f",
    "loss": ".5f",
    "games": ",",
    "return": ".1f",
}


def make_envs(game, count):
    return AtariVectorEnv(game, count, num_threads=1)


class Network(nn.Module):
    """A dueling Q-network that is small enough to train on one core."""

    def __init__(self, actions):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 4, stride=4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 32, 3, stride=2), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU(inplace=True)),
            nn.Linear(256, 1 + actions),
        )
        for layer in self.layers[:-1]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        # These are published and saved with the parameters.
        self.register_buffer("background", torch.zeros(1, 4, 84, 84))
        self.register_buffer("updates", torch.tensor(0))
        self.to(memory_format=torch.channels_last)  # The faster layout for small convolutions.

    def pixels(self, obs):
        """The input for these stacks. Without the background, what moves stands out."""
        obs = torch.as_tensor(obs).contiguous(memory_format=torch.channels_last)
        return obs.float().sub_(self.background).mul_(1 / 64)

    def forward(self, pixels):
        outputs = self.layers(pixels)
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


@torch.no_grad()
def collect(collector, buffer, weights, game):
    torch.set_num_threads(1)
    rng = np.random.default_rng(collector.seed)
    envs = make_envs(game, ENVS)
    actions = envs.single_action_space.n
    network = Network(actions)
    weights.pull(network)
    recorder = sr.Recorder(buffer, envs)
    obs, _ = recorder.reset(seed=collector.seed)
    values = network(network.pixels(obs)).numpy()
    returns = np.zeros(ENVS)
    trail = collections.deque(maxlen=N_STEP)
    while True:
        epsilon = np.maximum(EPSILON, 1 - network.updates.item() / EXPLORING_UPDATES)
        explores = rng.random(ENVS) < epsilon
        action = np.where(explores, rng.integers(actions, size=ENVS), values.argmax(1))
        obs, reward, terminated, truncated, _ = recorder.step(action)
        ended = terminated | truncated
        trail.append((recorder.ids, values[np.arange(ENVS), action], reward, ended))
        weights.pull(network)
        values = network(network.pixels(obs)).numpy()

        # Actor-side priorities: the n-step error of the oldest rows, from values already at hand.
        if len(trail) == N_STEP:
            wanted = values.max(1)
            for *_, earned, last in reversed(trail):
                wanted = earned + GAMMA * wanted * ~last
            ids, expected, *_ = trail[0]
            buffer.update_priorities(ids, np.abs(wanted - expected))

        returns += reward
        for score in returns[ended]:
            collector.report(score=float(score))
        returns[ended] = 0


def learn(network, target, optimizer, batch):
    """Make one update, and return its loss and each row's error."""
    with torch.no_grad():
        pixels = network.pixels(batch["next_obs"])
        future = target(pixels).gather(1, network(pixels).argmax(1, keepdim=True)).squeeze(1)
    wanted = batch["reward"] + batch.discount * future
    pixels = network.pixels(batch["obs"])
    taken = network(pixels).gather(1, batch["action"][:, None]).squeeze(1)
    loss = (batch.weights * nn.functional.huber_loss(taken, wanted, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    network.updates += 1
    return loss.detach(), (wanted - taken).abs()


class Progress:
    """Each report prints what happened since the last one, and appends it to `curve`."""

    def __init__(self, buffer, collectors, curve, scores):
        self.buffer, self.collectors, self.curve, self.scores = buffer, collectors, curve, scores
        self.time, self.stats = time.monotonic(), buffer.stats()
        self.losses = []
        print(*(name.rjust(9) for name in COLUMNS), flush=True)

    def report(self, updates):
        now, stats = time.monotonic(), self.buffer.stats()
        seconds = now - self.time
        added, sampled = (stats[name] - self.stats[name] for name in ("added", "sampled"))
        self.scores += [report["score"] for report in self.collectors.reports()]
        before = self.curve[-1] if self.curve else {"seconds": 0, "steps": 0}
        line = {
            "seconds": before["seconds"] + seconds,
            "steps": max(before["steps"] + added, stats["added"]),  # Also if saved rows were lost.
            "updates": updates,
            "rows in/s": added / seconds,
            "rows out/s": sampled / seconds,
            "fill": stats["size"] / stats["capacity"],
            "MB": stats["nbytes"] / 1e6,
            "loss": mean(self.losses),
            "games": len(self.scores),
            "return": mean(self.scores[-RECENT_GAMES:]),
        }
        self.curve.append(line)
        self.time, self.stats, self.losses = now, stats, []
        cells = {name: format(line[name], COLUMNS[name]).replace("nan", "-") for name in line}
        print(*(cell.rjust(max(9, len(name))) for name, cell in cells.items()), flush=True)


def mean(values):
    return float(sum(values) / len(values)) if values else math.nan


def write_curve(stem, curve, game):
    from matplotlib.figure import Figure  # Imported here, so that collectors start without it.

    stem.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{stem}.csv", "w", newline="") as file:
        table = csv.DictWriter(file, COLUMNS)
        table.writeheader()
        table.writerows(curve)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(
        title=game, xlabel="steps", ylabel=f"mean return of the last {RECENT_GAMES} games"
    )
    axes.plot([line["steps"] for line in curve], [line["return"] for line in curve])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    figure.savefig(f"{stem}.png", dpi=120)
    print(f"wrote {stem}.csv and {stem}.png")


def save_learner(path, run, parts):
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(run | {name: part.state_dict() for name, part in parts.items()}, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)  # A kill leaves the old file or the new one.


def save_rows(path, buffer):
    if path:
        count = buffer.save(f"{path}.npz", hold=True)  # Collectors overwrite no unsaved row.
        print(f"saved {count:,} rows to {path}.npz", flush=True)


def resume(args, parts):
    run = torch.load(args.checkpoint, map_location="cpu")
    for option in ("game", "min_size"):  # The saved rows and their rate limit depend on these.
        if run.get(option, getattr(args, option)) != getattr(args, option):
            raise SystemExit(
                f"{args.checkpoint} was made with --{option.replace('_', '-')} {run[option]}. "
                "Pass that again, or another --checkpoint."
            )
    with (
        contextlib.suppress(FileNotFoundError),  # Only a killed run leaves its buffer behind.
        sr.ReplayBuffer.attach(run["buffer"], directory=run.get("directory")) as buffer,
    ):
        if others := set(buffer.stats()["pids"]) - {os.getpid()}:
            raise SystemExit(f"{args.checkpoint} is in use. End processes {sorted(others)} first.")
        save_rows(args.checkpoint, buffer)
        buffer.unlink()
    for name, part in parts.items():
        part.load_state_dict(run.pop(name))
    return run


def open_buffer(args, name, fields, resumed):
    # With a checkpoint the buffer is persistent, so that its rows outlive a kill.
    options = {"name": name, "persist": bool(args.checkpoint), "directory": args.directory}
    if resumed and os.path.exists(rows := f"{args.checkpoint}.npz"):
        return sr.ReplayBuffer.load(rows, capacity=args.capacity, seed=args.seed, **options)
    return sr.ReplayBuffer(
        args.capacity or CAPACITY,
        fields,
        priority=sr.Proportional(alpha=0.5),
        rate_limit=sr.RateLimit(SAMPLES_PER_ROW, min_size=args.min_size, slack=2_000),
        seed=args.seed,
        **options,
    )


def train(args, run, parts, buffer, weights, collectors):
    network, target, optimizer = parts.values()
    updates, device = network.updates.item(), network.updates.device
    buffer.wait(args.min_size)
    if updates == 0:
        frames = torch.from_numpy(buffer.latest(256, keys=["obs"])["obs"][:, -1])
        network.background[:] = frames.median(0).values

    progress = Progress(buffer, collectors, run["curve"], run["scores"])
    deadline = progress.time + args.seconds
    interval = max(REPORT_SECONDS, args.seconds / MOST_REPORTS)
    with sr.Loader(buffer, args.batch_size, device=device, n_step=N_STEP, gamma=GAMMA) as loader:
        for batch in loader:
            loss, errors = learn(network, target, optimizer, batch)
            loader.update_priorities(batch.ids, errors)  # Does not wait for a GPU.
            progress.losses.append(loss)
            updates += 1
            if updates % PUBLISH_EVERY == 0:
                weights.publish(network)
            if updates % SYNC_EVERY == 0:
                sr.hard_update(target, network)

            if time.monotonic() >= min(progress.time + interval, deadline):
                progress.report(updates)
                save_learner(args.checkpoint, run, parts)
                if progress.time >= deadline:
                    break


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to train")
    parser.add_argument("--game", default="pong")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--capacity", type=int, help=f"rows; by default as saved, or {CAPACITY:,}")
    parser.add_argument("--min-size", type=int, default=2_000, help="rows before the first update")
    parser.add_argument("--directory", type=os.path.abspath, help="for the buffer, not /dev/shm")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    parser.add_argument("--curve", type=Path, help="write the curve to CURVE.csv and CURVE.png")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse_arguments(argv)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    envs = make_envs(args.game, 1)
    fields = sr.fields_for(envs, stack=4, compress=True)  # Each frame is stored once, and packed.
    network = Network(envs.single_action_space.n).to(device)
    envs.close()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    parts = {"network": network, "target": copy.deepcopy(network), "optimizer": optimizer}

    run = {"buffer": f"apex-{secrets.token_hex(6)}", "curve": [], "scores": []}
    if resumed := args.checkpoint and args.checkpoint.exists():
        run = resume(args, parts)
    run |= {"game": args.game, "min_size": args.min_size, "directory": args.directory}
    save_learner(args.checkpoint, run, parts)  # The name is on disk before a buffer has it.
    updates = network.updates.item()

    with (
        contextlib.suppress(KeyboardInterrupt),
        open_buffer(args, run["buffer"], fields, resumed) as buffer,
        sr.SharedWeights(network) as weights,
        contextlib.ExitStack() as after_collectors,
    ):
        print(
            f"{args.game}: {args.collectors} collectors of {ENVS} envs, learner on {device}. "
            f"Ctrl-C stops.\n{'resuming' if resumed else 'starting'} at update {updates:,} with "
            f"{len(buffer):,} of {buffer.capacity:,} rows in buffer {buffer.name}",
            flush=True,
        )
        with sr.Collectors(
            collect,
            args.collectors,
            args=(buffer, weights, args.game),
            seed=args.seed + updates,
            stall_timeout=STALL_SECONDS,
        ) as collectors:
            try:
                train(args, run, parts, buffer, weights, collectors)
            finally:  # SIGTERM raises SystemExit in this block, and a second one is ignored.
                save_learner(args.checkpoint, run, parts)
                save_rows(args.checkpoint, buffer)
                after_collectors.callback(buffer.unlink)  # If the save fails, the rows stay there.
                if args.curve and run["curve"]:
                    write_curve(args.curve, run["curve"], args.game)


if __name__ == "__main__":
    main()
