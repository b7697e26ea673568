import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.vector import NormalizeObservation

from evrm.core.errors import EvrmError
from evrm_envs.gym import RowsEnv
from evrm_envs.task import Reward


def make(**options):
    return gymnasium.make("evrm_envs.gym:evrm/Host-v0", render_mode=None, **options).unwrapped


def test_the_reward_can_be_recomputed_from_info():
    env = make(instances=2, pool={"cpu": 0.5}, reward=Reward(imbalance=0, change=0, kill=0))
    env.reset(seed=0)
    _, reward, _, _, info = env.step(np.zeros(8))
    cost = (info["unmet"] + info["price"] * info["slack"]) / env.episodes.task.unit.ravel()
    assert reward == pytest.approx(-cost.mean())
    assert info["pool"][0] == 0.5 >= info["share"][:2].sum()


def test_traces_give_the_demand_and_the_length(tmp_path):
    rows = (f"{60 * tick},{1 + tick % 2}\n" for tick in range(21))
    (tmp_path / "a.csv").write_text("time,cpu\n" + "".join(rows))
    env = make(traces=tmp_path, instances=1, pool=3, features="paper", reward="paper")
    check_env(env, skip_render_check=True)
    assert env.reset(seed=0)[0].shape == (4 * 13,)
    steps = [env.step(np.zeros(4)) for _ in range(20)]
    assert [step[3] for step in steps] == [False] * 19 + [True]
    cores = np.array([step[4]["demand"][0] for step in steps])
    assert cores / cores[0] == pytest.approx([1, 2] * 10)
    assert steps[0][4]["pool"][0] == pytest.approx(3 * cores.mean(), rel=0.02)
    assert steps[0][4]["managed"].tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    "options",
    [{"reward": "speed"}, {"features": "all"}, {"pool": {"tpu": 1}}, {"pool": 0}, {"pool": "2"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(EvrmError, match=next(iter(options))):
        make(**options)


def test_the_registered_rows_reset_on_the_next_step_and_can_be_normalised():
    env = NormalizeObservation(gymnasium.make_vec("evrm/Rows-v0", 2, instances=3, ticks=2))
    assert env.reset(seed=0)[0].shape == (2 * 4 * 3, 91)
    steps = [env.step(env.action_space.sample()) for _ in range(5)]
    assert [step[3].all() for step in steps] == [False, True, False, False, True]
    assert [step[1].any() for step in steps] == [True, True, False, True, True]


def test_rows_that_reset_in_the_same_step_hand_over_their_last_info():
    env = RowsEnv(hosts=1, ticks=1)
    env.reset(seed=0)
    info = env.step(env.action_space.sample())[4]
    assert info["_final_info"].all() and (info["final_info"]["demand"] > 0).all()
    assert "demand" not in info
