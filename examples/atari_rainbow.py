"""Rainbow on Atari. The same command resumes a run that was stopped.

The preset 100k is data-efficient Rainbow (van Hasselt et al., 2019), and runs on one core.
The preset 200m is for a GPU and many cores. Any of a preset's settings can be given as an option.
"""

import argparse
import contextlib
import copy
import fcntl
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from torch import nn

import shmreplay as sr

PRESETS = ("100k", "200m")
SETTINGS = {  # A value for each preset, and what it means.
    "frames": (400_000, 200_000_000, "emulator frames to train for, four to a step"),
    "sticky": (0.0, 0.25, "the chance that a frame repeats the previous action"),
    "noops": (30, 0, "the most no-ops at the start of a game"),
    "life_ends_episode": (True, False, "store a lost life as terminal"),
    "collectors": (0, 2, "processes that play; with 0 the learner plays between its updates"),
    "envs": (1, 16, "envs in a group; each collector has two groups"),
    "network": ("small", "nature", "small, nature or impala"),
    "hidden": (256, 512, "units in the value stream, and in the advantage stream"),
    "noise": (0.1, 0.5, "the noisy layers' initial scale"),
    "capacity": (100_000, 1_000_000, "steps in the buffer"),
    "compress": (False, True, "compress the stored frames"),
    "cache_gb": (0.0, 8.0, "device memory for frames, so that each is sent there once"),
    "min_size": (1_600, 20_000, "steps before the first update"),
    "batch_size": (32, 256, "steps in an update"),
    "replay_ratio": (32, 8, "steps drawn for each step played"),
    "n_step": (20, 3, "steps in a return"),
    "learning_rate": (1e-4, 2.5e-4, "for Adam"),
    "target_every": (2_000, 250, "updates between copies to the target network"),
    "eval_every": (40_000, 1_000_000, "frames between evaluations"),
    "eval_games": (10, 10, "games in each of those"),
    "final_games": (100, 100, "games in the evaluation at the end"),
}
MAY_CHANGE = {"frames", "cache_gb", "eval_every", "eval_games", "final_games"}  # On resuming.

FRAME_SKIP = 4
GAMMA = 0.99
ATOMS, MAX_VALUE = 51, 10.0
ALPHA, FIRST_BETA = 0.5, 0.4
ADAM_EPSILON = 1.5e-4
MAX_GRADIENT_NORM = 10.0
EVAL_EPSILON = 0.001
PUBLISH_EVERY = 8  # Updates.
LOG_SECONDS = 30
SAVE_SECONDS = 900


# The network. Each encoder has `pixels`, which turns stacks of bytes into its input.


class SmallEncoder(nn.Sequential):
    """Two 5 by 5 convolutions of stride 5, without padding, which see 75 by 75 pixels.

    Their patches do not overlap, so each is a matrix product. On a CPU that is faster.
    """

    features = 3 * 3 * 64

    def __init__(self):
        super().__init__(
            *(nn.Linear(5 * 5 * 4, 32), nn.ReLU(inplace=True)),
            *(nn.Unflatten(0, (-1, 5 * 5)), nn.Flatten()),
            *(nn.Linear(5 * 5 * 32, 64), nn.ReLU(inplace=True)),
            *(nn.Unflatten(0, (-1, 3 * 3)), nn.Flatten()),
        )

    def pixels(self, obs):
        """A row for each patch. The 25 that make up a patch of the second layer are adjacent."""
        # A pixel's four frames move as one int32.
        image = torch.stack(obs[:, :, :75, :75].unbind(1), dim=-1).view(torch.int32)
        patches = image.view(-1, 3, 5, 5, 3, 5, 5).permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, 5 * 5)
        return patches.view(torch.uint8).float().mul_(1 / 255)


class ConvEncoder(nn.Sequential):
    def pixels(self, obs):
        return obs.contiguous(memory_format=torch.channels_last).float().mul_(1 / 255)


class NatureEncoder(ConvEncoder):
    features = 7 * 7 * 64

    def __init__(self):
        super().__init__(
            *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(inplace=True)),
            nn.Flatten(),
        )


class Residual(nn.Sequential):
    def __init__(self, channels):
        super().__init__(
            *(nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)),
            *(nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)),
        )

    def forward(self, x):
        return x + super().forward(x)


class ImpalaEncoder(ConvEncoder):
    features = 11 * 11 * 32

    def __init__(self):
        layers = []
        for before, after in itertools.pairwise((4, 16, 32, 32)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [Residual(after), Residual(after)]
        super().__init__(*layers, nn.ReLU(), nn.Flatten())


ENCODERS = {"small": SmallEncoder, "nature": NatureEncoder, "impala": ImpalaEncoder}


class NoisyLinear(nn.Module):
    """Factorised Gaussian noise, drawn anew in each call. In `eval` mode there is none."""

    def __init__(self, inputs, outputs, noise):
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((inputs, outputs), noise * bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), noise * bound))

    def forward(self, x):
        mean = torch.addmm(self.bias, x, self.weight)
        if not self.training:
            return mean
        normal = torch.randn(sum(self.weight.shape), device=x.device)
        before, after = normal.abs().sqrt_().copysign_(normal).split(self.weight.shape)
        # The same as adding weight_sigma * outer(before, after) to the weight, without building it.
        return mean.addcmul_(torch.addmm(self.bias_sigma, x * before, self.weight_sigma), after)


class Network(nn.Module):
    """Dueling and distributional: for each action, the logits of its return over `support`."""

    def __init__(self, args):
        super().__init__()
        self.encoder = ENCODERS[args.network]()
        self.value, self.advantage = (
            nn.Sequential(
                NoisyLinear(self.encoder.features, args.hidden, args.noise),
                nn.ReLU(inplace=True),
                NoisyLinear(args.hidden, outputs * ATOMS, args.noise),
            )
            for outputs in (1, args.actions)
        )
        self.register_buffer("support", torch.linspace(-MAX_VALUE, MAX_VALUE, ATOMS))
        self.register_buffer("frames", torch.tensor(0))  # Tells the evaluator what it was sent.

    def forward(self, pixels):
        features = self.encoder(pixels)
        advantage = self.advantage(features).unflatten(1, (-1, ATOMS))
        return advantage + (self.value(features)[:, None] - advantage.mean(1, keepdim=True))

    def best_actions(self, pixels):
        return (self(pixels).softmax(2) @ self.support).argmax(1)

    @torch.inference_mode()
    def act(self, obs):
        obs = torch.as_tensor(obs, device=self.support.device)
        return self.best_actions(self.encoder.pixels(obs)).cpu().numpy()


# Learning.


def project(returns, chances, support):
    """Share each return's chance between the two atoms beside it, the nearer getting more."""
    distances = returns.clamp(support[0], support[-1])[:, :, None] - support
    shares = (1 - distances.abs_() / (support[1] - support[0])).relu_()
    return (chances[:, None] @ shares).squeeze(1)


def learn(network, target, optimizer, batch):
    """Make one double Q-learning update, and return each step's loss."""
    rows = torch.arange(len(batch.ids), device=network.support.device)
    with torch.no_grad():
        pixels = network.encoder.pixels(batch["next_obs"])
        chances = target(pixels)[rows, network.best_actions(pixels)].softmax(1)
        # The reward is an n-step sum, and the discount is gamma ** n, or 0 after a terminal step.
        returns = batch["reward"][:, None] + batch.discount[:, None] * network.support
        wanted = project(returns, chances, network.support)
    logits = network(network.encoder.pixels(batch["obs"]))[rows, batch["action"]]
    losses = nn.functional.cross_entropy(logits, wanted, reduction="none")
    optimizer.zero_grad()
    (batch.weights * losses).mean().backward()
    nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, foreach=True)
    optimizer.step()
    return losses.detach()


# Playing.


def make_envs(args, count):
    """Whole games with raw scores. Clipping and lost lives concern only what is stored."""
    return AtariVectorEnv(
        args.game,
        count,
        frameskip=FRAME_SKIP,
        repeat_action_probability=args.sticky,
        noop_max=args.noops,
        reward_clipping=False,
        use_fire_reset=False,
    )


class Group:
    """Envs that step together, between `send` and `recv`, and are recorded in the buffer."""

    def __init__(self, args, buffer, seed):
        self.life_ends_episode = args.life_ends_episode
        self.lives, self.scores = np.zeros(args.envs, int), np.zeros(args.envs)
        self.recorder = sr.Recorder(buffer, make_envs(args, args.envs), transform=self.to_store)
        self.obs, _ = self.recorder.reset(seed=seed)

    def to_store(self, row, info):
        lost = self.life_ends_episode & (info["lives"] < self.lives)
        self.lives[:] = info["lives"]
        return {"reward": row["reward"].clip(-1, 1), "terminated": row["terminated"] | lost}

    def send(self, network):
        self.recorder.send(network.act(self.obs))  # The network's noise is all the exploration.

    def recv(self):
        """Return the scores of the games that this step ended."""
        self.obs, reward, terminated, truncated, _ = self.recorder.recv()
        ended = terminated | truncated
        self.scores += reward
        finished = self.scores[ended].tolist()
        self.scores[ended] = 0
        return finished


def collect(collector, args, buffer, network, weights):
    """While the network chooses the actions of one group, the other's emulators run."""
    groups = [Group(args, buffer, collector.seed + half * args.envs) for half in range(2)]
    weights.pull(network)
    for group in groups:
        group.send(network)
    for group in itertools.cycle(groups):
        for score in group.recv():
            collector.report(score=score)
        weights.pull(network)
        group.send(network)


def evaluate(args, network, games, seed):
    """The raw scores of whole games, played without the network's noise."""
    network.eval()
    rng = np.random.default_rng(seed)
    scores, score = [], 0.0
    with contextlib.closing(make_envs(args, 1)) as env:
        obs, _ = env.reset(seed=seed)
        while len(scores) < games:
            explores = rng.random() < EVAL_EPSILON
            action = rng.integers(args.actions, size=1) if explores else network.act(obs)
            obs, reward, terminated, truncated, _ = env.step(action)
            score += reward.item()
            if terminated or truncated:
                scores.append(score)
                score = 0.0
    return scores


def evaluate_snapshots(collector, args, network, snapshots):
    """An evaluator that falls behind goes on with the newest snapshot."""
    while True:
        if snapshots.pull(network) and snapshots.version > 1:  # The first is from before training.
            scores = evaluate(args, network, args.eval_games, collector.seed + snapshots.version)
            collector.report(evaluation=scores, frames=network.frames.item())
        time.sleep(0.2)


def work(collector, args, buffer, weights, snapshots):
    """The first process evaluates, and any others collect."""
    set_up_torch(collector.seed)
    network = Network(args).to(args.device)
    if collector.index == 0:
        evaluate_snapshots(collector, args, network, snapshots)
    else:
        collect(collector, args, buffer, network, weights)


def set_up_torch(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's averages decay into these, which are slow on a CPU.


# The run.


class Learner:
    """What a run keeps beside its buffer, and the checkpoint of both."""

    def __init__(self, args):
        self.args, self.updates = args, 0
        self.file, self.buffer_file = args.dir / "learner.pt", args.dir / "buffer.npz"
        self.network = Network(args).to(args.device)
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), args.learning_rate, eps=ADAM_EPSILON, fused=True
        )
        self.parts = {"network": self.network, "target": self.target, "optimizer": self.optimizer}
        self.fixed = {
            name: getattr(args, name)
            for name in ("game", "seed", *SETTINGS)
            if name not in MAY_CHANGE
        }

    def steps_at(self, updates):
        """The steps that are played by the time of that many updates."""
        return self.args.min_size + updates * self.args.batch_size // self.args.replay_ratio

    def save(self, buffer):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state | {"updates": self.updates, "settings": self.fixed}, f"{self.file}.tmp")
        buffer.save(self.buffer_file)
        os.replace(f"{self.file}.tmp", self.file)  # A kill during the save leaves the old pair.

    def resume(self):
        """Load the checkpoint, and return its buffer."""
        state = torch.load(self.file, map_location="cpu")
        for name, value in state["settings"].items():
            if value != self.fixed[name]:
                raise SystemExit(
                    f"The run in {self.args.dir} has {name} = {value}, not {self.fixed[name]}. "
                    "Pass that again, or another --dir."
                )
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.updates = state["updates"]
        return sr.ReplayBuffer.load(self.buffer_file, seed=self.args.seed + self.updates)


def new_buffer(args, fields):
    # The limit keeps collectors at the replay ratio. A learner that plays keeps to it by itself.
    limit = sr.RateLimit(args.replay_ratio, min_size=args.min_size, slack=8 * args.batch_size)
    return sr.ReplayBuffer(
        args.capacity,
        fields,
        priority=sr.Proportional(ALPHA),
        rate_limit=limit if args.collectors else None,
        seed=args.seed,
    )


class Log:
    """Prints values and writes them for TensorBoard, against frames."""

    def __init__(self, folder, frames):
        from torch.utils.tensorboard import SummaryWriter  # Here, so that workers start without it.

        # This hides what a killed run logged after its last checkpoint.
        self.board = SummaryWriter(folder, purge_step=frames + 1)

    def write(self, frames, values):
        for name, value in values.items():
            self.board.add_scalar(name, value, frames)
        cells = (f"{name} {value:,.{0 if value >= 100 else 2}f}" for name, value in values.items())
        print(f"{frames:>11,} frames:", *cells, sep="  ", flush=True)

    def close(self):
        self.board.close()


def speed(start, end):
    """Between two readings of the clock, the frames, and the time spent waiting for batches."""
    seconds, frames, waited = np.subtract(end, start)
    return {"speed/frames_per_second": frames / seconds, "speed/waiting_share": waited / seconds}


def train(args, learner, buffer, weights, snapshots, workers, log):
    """Learn until `args.frames`, and return the speed."""
    network, first, last = learner.network, learner.updates, args.updates
    if first >= last:
        return {}
    steps, scores, losses = buffer.stats()["added"], [], []
    group = None if args.collectors else Group(args, buffer, args.seed + first)
    loader = sr.Loader(
        buffer,
        args.batch_size,
        device=args.device,
        prefetch=2 if args.collectors else 0,
        cache_bytes=int(args.cache_gb * 1e9),
        n_step=args.n_step,
        gamma=GAMMA,
        beta=lambda number: np.interp(first + number, (0, last), (FIRST_BETA, 1)),
    )

    def play_until(wanted):
        nonlocal steps
        while steps < wanted:
            group.send(network)
            scores.extend(group.recv())
            steps += np.count_nonzero(group.recorder.ids >= 0)  # A reset is no step.

    def reading():
        frames = FRAME_SKIP * buffer.stats()["added"]
        return time.monotonic(), frames, loader.stats()["seconds_waited"]

    def report(since):
        for message in workers.reports():
            if "evaluation" in message:
                log.write(message["frames"], {"eval/score": np.mean(message["evaluation"])})
            else:
                scores.append(message["score"])
        now = reading()
        values = speed(since, now) | {"train/loss": torch.stack(losses).mean().item()}
        log.write(now[1], values | ({"train/score": np.mean(scores)} if scores else {}))
        scores.clear()
        losses.clear()
        return now

    with loader:
        if group:
            play_until(args.min_size)
        buffer.wait(args.min_size)
        start = logged = saved = reading()
        while learner.updates < last:
            before, after = learner.steps_at(learner.updates), learner.steps_at(learner.updates + 1)
            if group:
                play_until(after)
            batch = next(loader)
            loss = learn(network, learner.target, learner.optimizer, batch)
            loader.update_priorities(batch.ids, loss)  # Does not wait for a GPU.
            losses.append(loss.mean())
            learner.updates += 1

            if learner.updates % args.target_every == 0:
                sr.hard_update(learner.target, network)
            if args.collectors and learner.updates % PUBLISH_EVERY == 0:
                weights.publish(network)
            if learner.updates == last:
                break  # The last report and the final evaluation follow.
            if FRAME_SKIP * before // args.eval_every < FRAME_SKIP * after // args.eval_every:
                network.frames.fill_(FRAME_SKIP * after)
                snapshots.publish(network)
            if time.monotonic() >= logged[0] + LOG_SECONDS:
                logged = report(logged)
                if logged[0] >= saved[0] + SAVE_SECONDS:
                    learner.save(buffer)
                    saved = logged
        return speed(start, report(logged))


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="100k")
    parser.add_argument("--game", default="ms_pacman", help="as ALE names its ROM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="by default runs/GAME-PRESET-SEED")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, (*values, meaning) in SETTINGS.items():
        kind = type(values[0])
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            help=f"{meaning} (100k: {values[0]}, 200m: {values[1]})",
            **({"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}),
        )
    preset = PRESETS.index(parser.parse_args(argv).preset)
    parser.set_defaults(**{name: values[preset] for name, values in SETTINGS.items()})
    args = parser.parse_args(argv)
    if args.game not in roms.get_all_rom_ids():
        parser.error(f"--game must be one of {', '.join(roms.get_all_rom_ids())}")
    if args.network not in ENCODERS:
        parser.error(f"--network must be one of {', '.join(ENCODERS)}")
    for name in ("envs", "batch_size", "replay_ratio", "target_every", "eval_every", "eval_games"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    args.updates = (
        (args.frames // FRAME_SKIP - args.min_size) * args.replay_ratio // args.batch_size
    )
    if args.updates < 1:
        parser.error(f"--frames leaves no update after the --min-size of {args.min_size:,} steps")
    args.dir = args.dir or Path("runs", f"{args.game}-{args.preset}-{args.seed}")
    return args


def main(argv=None):
    args = parse_arguments(argv)
    with contextlib.closing(make_envs(args, 1)) as env:
        args.actions = int(env.single_action_space.n)
        fields = sr.fields_for(env, stack=4, compress=args.compress)  # Each frame is stored once.
    set_up_torch(args.seed)
    learner = Learner(args)
    args.dir.mkdir(parents=True, exist_ok=True)

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        try:
            fcntl.flock(enter((args.dir / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit(f"Another run is using {args.dir}. Pass another --dir.") from None
        buffer = enter(learner.resume() if learner.file.exists() else new_buffer(args, fields))
        weights, snapshots = (enter(sr.SharedWeights(learner.network)) for _ in range(2))
        frames = FRAME_SKIP * buffer.stats()["added"]
        log = enter(contextlib.closing(Log(args.dir, frames)))
        print(f"{args.dir}: at frame {frames:,} of {args.frames:,}, on {args.device}", flush=True)

        shared, seed = (args, buffer, weights, snapshots), args.seed + learner.updates
        with sr.Collectors(work, 1 + args.collectors, args=shared, seed=seed) as workers:
            try:
                result = train(args, learner, buffer, weights, snapshots, workers, log)
                learner.save(buffer)
            except (KeyboardInterrupt, SystemExit, sr.CollectorError):  # SIGTERM is a SystemExit.
                learner.save(buffer)
                print("Saved. The same command resumes.", flush=True)
                raise

        frames = FRAME_SKIP * buffer.stats()["added"]
        scores = evaluate(args, learner.network, args.final_games, args.seed + 2**30)
        if scores:
            log.write(frames, {"eval/final_score": np.mean(scores)})
        result |= {"frames": frames, "updates": learner.updates, "scores": scores}
        file = args.dir / "result.json"  # A finished run that is started again keeps its speeds.
        earlier = json.loads(file.read_text()) if file.exists() else {}
        Path(f"{file}.tmp").write_text(json.dumps(earlier | result))
        os.replace(f"{file}.tmp", file)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
