"""Data sets in D4RL's layout, and a row-by-row model of what reading one gives."""

import h5py
import numpy as np

from shmreplay.support import nested


def flat_data(length=12, terminals=(3, 4), timeouts=(8,)):
    """Row i observes (i, i + 0.5, -i). The flags are set in the rows listed."""
    index = np.arange(length)
    return {
        "observations": np.stack([index, index + 0.5, -index], axis=1).astype(np.float32),
        "actions": np.stack([index / 4, index / 8], axis=1).astype(np.float32),
        "rewards": (index * 2).astype(np.float32),
        "terminals": np.isin(index, terminals),
        "timeouts": np.isin(index, timeouts),
    }


def write_hdf5(path, data, **options):
    with h5py.File(path, "w") as file:
        for name, array in nested.leaves(data):
            file.create_dataset("/".join(name), data=array, **options)
    return path


def write_npz(path, data, save=np.savez):
    with open(path, "wb") as file:
        save(file, **{"/".join(name): array for name, array in nested.leaves(data)})
    return path


def naive_episodes(data, max_steps=None):
    """A list of rows for each episode that keeps one, and the terminals that end no episode."""
    length = len(data["terminals"])
    episodes, strays = [[]], 0
    for i in range(length):
        terminal, timeout = bool(data["terminals"][i]), "timeouts" in data and data["timeouts"][i]
        if "episode_terminals" in data:
            ends = bool(data["episode_terminals"][i])
        else:
            timeout = timeout or len(episodes[-1]) + 1 == max_steps
            ends = terminal or timeout
        strays += terminal and not ends
        row = {"obs": data["observations"][i], "action": data["actions"][i]}
        row |= {"reward": data["rewards"][i], "terminated": bool(ends and terminal)}
        row["truncated"] = bool(ends and (timeout or not terminal))
        if "next_observations" in data:
            row["next_obs"] = data["next_observations"][i]
        else:
            row["next_obs"] = data["observations"][i if ends else min(i + 1, length - 1)]
        episodes[-1].append(row)
        if ends:
            episodes.append([])
    for episode in episodes:
        if episode and "next_observations" not in data and not episode[-1]["terminated"]:
            episode.pop()
            if episode:
                episode[-1]["truncated"] = True
    return [episode for episode in episodes if episode], strays


def assert_holds(buffer, episodes):
    """The buffer has these episodes and no more, with the dtypes of their values."""
    rows, stored = [row for episode in episodes for row in episode], buffer.latest()
    assert set(stored) == set(rows[0])
    for name in stored:
        expected = np.array([row[name] for row in rows])
        np.testing.assert_array_equal(stored[name], expected, name, strict=True)
    starts = np.cumsum([0, *map(len, episodes[:-1])])
    assert sorted(buffer.sample_starts().ids.tolist()) == starts.tolist()
    stats = buffer.stats()
    assert (buffer.capacity, stats["episodes"], stats["breaks"]) == (len(rows), len(episodes), 0)
