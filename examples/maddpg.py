"""MADDPG on mpe2's speaker and listener: agents of different shapes share each row.

The speaker sees which landmark is the goal and cannot move. The listener moves, and hears the
speaker. Each has an actor of its own, and a critic that sees both.
"""

import argparse
import copy

import torch
from mpe2 import simple_speaker_listener_v4
from torch import nn

import shmreplay as sr

MIN_SIZE = 1_000
STEPS_PER_UPDATE = 10
BATCH_SIZE = 256
N_STEP = 3
GAMMA = 0.95
TAU = 0.02
LEARNING_RATE = 3e-3
LOGIT_PENALTY = 1e-3
EVALUATE_EVERY = 5_000


def make_env():
    return simple_speaker_listener_v4.parallel_env(continuous_actions=True)


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Team(nn.Module):
    def __init__(self, fields):
        super().__init__()
        sizes = {
            agent: (field.shape[0], fields["action"][agent].shape[0])
            for agent, field in fields["obs"].items()
        }
        joint_size = sum(map(sum, sizes.values()))
        self.actors = nn.ModuleDict({agent: mlp(*size) for agent, size in sizes.items()})
        self.critics = nn.ModuleDict({agent: mlp(joint_size, 1) for agent in sizes})

    @torch.no_grad()
    def act(self, obs, explore=False):
        logits = {agent: actor(torch.as_tensor(obs[agent])) for agent, actor in self.actors.items()}
        squash = nn.functional.gumbel_softmax if explore else torch.softmax
        return {agent: squash(values, dim=-1) for agent, values in logits.items()}

    def value(self, agent, obs, action):
        joint = [part[name] for name in self.actors for part in (obs, action)]
        return self.critics[agent](torch.cat(joint, 1)).squeeze(1)

    def values(self, obs, action):
        """Shaped (batch, agents), like the buffer's reward and discount."""
        return torch.stack([self.value(agent, obs, action) for agent in self.critics], 1)


def critic_loss(team, target, batch):
    with torch.no_grad():
        future = target.values(batch["next_obs"], target.act(batch["next_obs"]))
    wanted = batch["reward"] + batch.discount * future
    return ((team.values(batch["obs"], batch["action"]) - wanted) ** 2).mean()


def actor_loss(team, batch):
    loss = 0
    for agent, actor in team.actors.items():
        logits = actor(batch["obs"][agent])
        action = batch["action"] | {agent: nn.functional.gumbel_softmax(logits)}
        loss += LOGIT_PENALTY * (logits**2).mean() - team.value(agent, batch["obs"], action).mean()
    return loss


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def to_numpy(action):
    return {agent: values.numpy() for agent, values in action.items()}


def evaluate(policy, episodes):
    """The mean return per agent, from the same starts every time."""
    env, total = make_env(), 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=1_000_000 + episode)
        while env.agents:
            obs, reward, *_ = env.step(policy(obs))
            total += sum(reward.values()) / len(reward)
    return total / episodes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=25_000)
    parser.add_argument("--episodes", type=int, default=100, help="in each evaluation")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    env = make_env()
    fields = sr.fields_for(env)  # Observations and actions are nested by agent.
    team = Team(fields)
    target = copy.deepcopy(team)
    actor_optimizer = torch.optim.Adam(team.actors.parameters(), LEARNING_RATE, fused=True)
    critic_optimizer = torch.optim.Adam(team.critics.parameters(), LEARNING_RATE, fused=True)

    def random_play(obs):
        return {agent: torch.rand(field.shape).numpy() for agent, field in fields["action"].items()}

    print(f"random play  return {evaluate(random_play, args.episodes):6.1f}", flush=True)

    with sr.ReplayBuffer(100_000, fields, seed=args.seed) as buffer:
        recorder = sr.Recorder(buffer, env)
        obs, _ = recorder.reset(seed=args.seed)
        for step in range(1, args.steps + 1):
            obs, *_ = recorder.step(to_numpy(team.act(obs, explore=True)))
            if not env.agents:
                obs, _ = recorder.reset()

            if step >= MIN_SIZE and step % STEPS_PER_UPDATE == 0:
                batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA).to("cpu")
                descend(critic_optimizer, critic_loss(team, target, batch))
                descend(actor_optimizer, actor_loss(team, batch))
                sr.soft_update(target, team, TAU)
            if step % EVALUATE_EVERY == 0 or step == args.steps:
                score = evaluate(lambda obs: to_numpy(team.act(obs)), args.episodes)
                print(f"steps {step:6}  return {score:6.1f}", flush=True)


if __name__ == "__main__":
    main()
