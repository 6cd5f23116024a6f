import numpy as np
import pytest
import torch
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss
from torchrl.objectives.value.functional import td0_return_estimate

import shmreplay as sr
from shmreplay.integrations.torchrl import to_tensordict

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")

FIELDS = {"obs": sr.Field(1), "action": sr.Field((), "int64"), "reward": sr.Field()}
FIELDS |= {"next_obs": sr.Field(1), "terminated": sr.Field((), bool)}
FIELDS |= {"truncated": sr.Field((), bool)}


@pytest.fixture
def buffer(make_buffer):
    """An episode that is truncated after three rows, and one that terminates after two."""
    buffer = make_buffer(8, FIELDS, priority=sr.Proportional(1, eps=0))
    buffer.extend(
        obs=[1, 2, 3, 10, 11],
        action=[0, 1, 0, 1, 0],
        reward=[1, 2, 4, 8, 16],
        next_obs=[2, 3, 4, 11, 12],
        terminated=[0, 0, 0, 0, 1],
        truncated=[0, 0, 1, 0, 0],
        priority=[1, 2, 4, 8, 16],
    )
    return buffer


@pytest.fixture
def dqn_loss():
    """With Q(obs) = (obs, 2 obs) and gamma = 0.5."""
    network = torch.nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[1.0], [2.0]])
    actor = QValueActor(network, in_keys=["observation"], action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    return loss


# Q is 1, 4, 3, 20, 11. One step gives the targets 1 + 4/2, 2 + 6/2, 4 + 8/2, 8 + 22/2, 16.
ONE_STEP = [(3 - 1) ** 2, (5 - 4) ** 2, (8 - 3) ** 2, (19 - 20) ** 2, (16 - 11) ** 2]
# Two give 1 + 2/2 + 6/4, 2 + 4/2 + 8/4, 4 + 8/2 (truncated), 8 + 16/2 (terminated), 16.
TWO_STEPS = [(3.5 - 1) ** 2, (6 - 4) ** 2, (8 - 3) ** 2, (16 - 20) ** 2, (16 - 11) ** 2]


@pytest.mark.parametrize(
    ("options", "squared_errors"),
    [({}, ONE_STEP), ({"gamma": 0.5}, ONE_STEP), ({"n_step": 2, "gamma": 0.5}, TWO_STEPS)],
)
def test_dqn_loss_is_the_weighted_one_worked_out_by_hand(buffer, dqn_loss, options, squared_errors):
    batch = buffer.sample(5, beta=1, replace=False, **options)
    data = to_tensordict(batch)

    loss = dqn_loss(data)["loss"]

    by_hand = np.average(squared_errors, weights=[1, 1 / 2, 1 / 4, 1 / 8, 1 / 16])
    assert loss.item() == pytest.approx(by_hand)
    assert buffer.update_priorities(batch.ids, data["td_error"]) == 5
    assert buffer.priorities(buffer.ids()).tolist() == pytest.approx(squared_errors)


@pytest.mark.parametrize("rows", [1, 5])
def test_the_keys_have_torchrls_shapes_and_dtypes(buffer, rows):
    data = to_tensordict(buffer.sample(rows, n_step=2, gamma=0.5))

    assert data.batch_size == (rows,)
    assert {key: (value.shape[1:], value.dtype) for key, value in data.items(True, True)} == {
        "observation": ((1,), torch.float32),
        "action": ((), torch.int64),
        "priority_weight": ((), torch.float32),
        "steps_to_next_obs": ((1,), data["steps_to_next_obs"].dtype),
        ("next", "observation"): ((1,), torch.float32),
        ("next", "reward"): ((1,), torch.float32),
        ("next", "done"): ((1,), torch.bool),
        ("next", "terminated"): ((1,), torch.bool),
        ("next", "truncated"): ((1,), torch.bool),
    }
    assert not data["steps_to_next_obs"].is_floating_point()


def test_a_loaders_batch_goes_through_the_loss_and_backward(buffer, dqn_loss):
    with sr.Loader(buffer, 4, device="cpu", n_step=2, gamma=0.5) as loader:
        batch = next(iter(loader))
    data = to_tensordict(batch)

    dqn_loss(data)["loss"].backward()

    assert data["observation"].data_ptr() == batch["obs"].data_ptr()
    assert data["td_error"].flatten().tolist() == [TWO_STEPS[row] for row in batch.ids]
    assert all(
        parameter.grad.any() for parameter in dqn_loss.parameters() if parameter.requires_grad
    )


def test_padding_of_sequences_adds_nothing_to_the_loss(buffer, dqn_loss):
    batch = buffer.sample_sequences(2, None, by="episode", replace=False)
    data = to_tensordict(batch)

    assert data.batch_size == (2, 3)
    assert data["is_init"].squeeze(-1).tolist() == [[True, False, False]] * 2
    assert data["collector", "mask"].tolist() == batch.mask.tolist()
    assert data["priority_weight"].tolist() == batch.mask.astype(float).tolist()
    assert dqn_loss(data)["loss"].item() == pytest.approx(np.mean(ONE_STEP))


def test_done_stands_for_terminated_and_any_dtype_will_do(make_buffer):
    buffer = make_buffer(4, {"reward": sr.Field(1, "int32"), "done": sr.Field()})
    buffer.extend(reward=[3, 4], done=[0, 0.5])

    outcome = to_tensordict(buffer.latest())["next"]

    assert outcome["reward"].dtype == torch.float32
    assert outcome["reward"].tolist() == [[3], [4]]
    assert outcome["done"].tolist() == outcome["terminated"].tolist() == [[False], [True]]
    assert not outcome["truncated"].any()


def test_nested_and_other_fields_keep_their_names(make_buffer):
    obs = {"image": sr.Frames((2, 3, 3), stack=2), "speed": sr.Field()}
    buffer = make_buffer(4, {"obs": obs, "next_obs": obs, "h": sr.Field(), "next_h": sr.Field()})
    image = np.arange(18).reshape(2, 3, 3)
    buffer.add(
        obs={"image": image, "speed": 1}, next_obs={"image": image, "speed": 2}, h=3, next_h=4
    )

    data = to_tensordict(buffer.latest())[0]

    assert data["observation", "image"].tolist() == image.tolist()
    keys = ("observation", "speed"), ("next", "observation", "speed"), "h", ("next", "h")
    assert [data[key].item() for key in keys] == [1, 2, 3, 4]


@pytest.mark.parametrize("reward", [(), (2,)])
@pytest.mark.parametrize("flag", [(), (2,)])
def test_torchrls_target_is_ours_with_agent_axes(make_buffer, reward, flag):
    fields = {"terminated": sr.Field(flag, bool), "truncated": sr.Field(flag, bool)}
    buffer = make_buffer(64, fields | {"reward": sr.Field(reward)})
    rng = np.random.default_rng(0)
    terminated, truncated = rng.random((2, 64, *flag)) < 0.4
    buffer.extend(reward=rng.random((64, *reward)), terminated=terminated, truncated=truncated)
    batch = buffer.get(buffer.ids(), n_step=3, gamma=0.5)
    data = to_tensordict(batch)
    outcome = data["next"]

    target = td0_return_estimate(
        0.5 ** data["steps_to_next_obs"],
        torch.full_like(outcome["reward"], 10),
        outcome["reward"],
        outcome["terminated"],
        done=outcome["done"],
    )

    assert target.shape == (64, *reward, 1)
    np.testing.assert_allclose(target[..., 0], batch["reward"] + 10 * batch.discount, rtol=1e-6)
    assert torch.equal(outcome["done"], outcome["terminated"] | outcome["truncated"])


def test_some_keys_or_no_rows_convert_too(buffer):
    assert set(to_tensordict(buffer.latest(keys=["obs"])).keys()) == {
        "observation",
        "priority_weight",
    }
    assert to_tensordict(buffer.latest(keys=["truncated"]))["next", "done"].sum() == 1
    assert to_tensordict(buffer.latest(0))["next", "done"].shape == (0, 1)


@pytest.mark.parametrize("name", ["observation", "next", "next_reward", "priority_weight"])
def test_a_field_that_would_replace_a_key_is_refused(make_buffer, name):
    buffer = make_buffer(4, {"obs": sr.Field(), "reward": sr.Field(), name: sr.Field()})
    buffer.add({"obs": 1, "reward": 2, name: 3})

    with pytest.raises(sr.SchemaError, match="already in use"):
        to_tensordict(buffer.latest())


def test_anything_but_a_batch_is_refused():
    with pytest.raises(TypeError, match="needs a Batch"):
        to_tensordict({"obs": np.zeros(3)})


def test_a_later_row_has_the_keys_of_a_drawn_one_under_future(buffer):
    data = to_tensordict(buffer.get([0, 1, 3], future=sr.Future(steps=2)))

    assert data["offset"].tolist() == [2, 1, 1]
    assert (data["future"] == to_tensordict(buffer.get([2, 2, 4])).exclude("priority_weight")).all()
    assert "relabelled" not in data and "source" not in data


def test_the_source_is_given_for_each_row_and_each_step_of_a_window(buffer):
    mix = sr.Mix([buffer, buffer])

    assert to_tensordict(mix.sample(2))["source"].tolist() == [0, 1]
    assert to_tensordict(mix.sample_sequences(2, 3))["source"].tolist() == [[0] * 3, [1] * 3]


def test_relabelled_rows_are_marked_and_a_field_may_not_hide_the_mark(make_buffer):
    goals = {"achieved_goal": sr.Field(), "desired_goal": sr.Field()}
    buffer = make_buffer(4, {"next_obs": goals, "relabelled": sr.Field()})
    buffer.add(next_obs={"achieved_goal": 1, "desired_goal": 9}, relabelled=5)
    her = sr.Hindsight(np.equal, share=0.5)

    data = to_tensordict(buffer.sample(4, hindsight=her, keys=["next_obs"]))

    assert (
        data["relabelled"].tolist() == (data["next", "observation", "desired_goal"] == 1).tolist()
    )
    assert data["relabelled"].sum() == 2
    assert to_tensordict(buffer.sample(1))["relabelled"] == 5
    with pytest.raises(sr.SchemaError, match="'relabelled', which is already in use"):
        to_tensordict(buffer.sample(4, hindsight=her))
