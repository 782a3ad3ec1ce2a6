"""What earlier releases have written still loads whole. Never rewrite those files.

Commit eb3f52b wrote `eb3f52b/`, at two ranks, halfway through each of these runs.
"""

from pathlib import Path

from integrations.common import assert_near, moments, on_two_ranks, tiny_gpt2, weights
from integrations.test_accelerator import Job
from integrations.test_trainer import trained
from ranks import on_ranks

import lazyshard
from checkpoint.test_resume import second_half

RELEASE = Path(__file__).with_name("eb3f52b")


@on_ranks(3, ["c10d"])
def test_a_folder_from_save():
    second_half(Path(__file__).with_name("format_1"), ())
    second_half(RELEASE / "save", ())


@on_two_ranks
def test_a_trainers_checkpoint(folder):
    whole = trained(folder, tiny_gpt2())
    resumed = trained(folder, tiny_gpt2(seed=1), resume=RELEASE / "trainer")
    assert_near(weights(resumed.model), weights(whole.model))
    assert_near(moments(resumed.optimizer), moments(whole.optimizer))


@on_two_ranks
def test_an_accelerators_state(folder):
    whole = Job(tiny_gpt2())
    expected = [whole.epoch() for _ in range(2)][-1]
    resumed = Job(tiny_gpt2(seed=1))
    resumed.accelerator.load_state(RELEASE / "accelerator")
    assert_near(resumed.epoch(), expected)


@on_two_ranks
def test_a_lightning_checkpoint(folder):
    from integrations import lit

    whole, resumed = lit.Model(), lit.Model(seed=1)
    lit.fit(whole, lazyshard.lightning.Strategy())
    lit.fit(resumed, lazyshard.lightning.Strategy(), resume=RELEASE / "lightning.ckpt")
    assert_near(weights(resumed), weights(whole))
