"""`lazyshard.lightning.Strategy`, beside Lightning's DDP."""

import pytest
import torch
import torch.distributed as dist
from parity import NARROW_TOLERANCE

import lazyshard
from integrations.common import (
    all_sharded,
    assert_near,
    assert_same,
    moments,
    on_two_ranks,
    weights,
)

BUILDS = {
    "in_init": {},
    "in_configure_model": dict(late=True),
    "sharded_by_the_user": dict(late=True, prepare=lambda module: lazyshard.shard(module.net)),
}


def results(model, strategy, **options):
    from integrations import lit

    trainer = lit.fit(model, strategy, **options)
    return weights(model), trainer.validate(model, lit.loader(), verbose=False)


@pytest.mark.parametrize("build", BUILDS)
@on_two_ranks
def test_fits_and_validates_as_under_ddp(folder, *, build):
    from integrations import lit

    expected = results(lit.Model(seed=dist.get_rank()), "ddp")
    model = lit.Model(seed=dist.get_rank(), **BUILDS[build])
    assert_near(results(model, lazyshard.lightning.Strategy()), expected)
    assert all_sharded(model.parameters()) and model.gradients_sharded == {True}


@on_two_ranks
def test_bf16_mixed(folder):
    from integrations import lit

    model, expected = lit.Model(), results(lit.Model(), "ddp", precision="bf16-mixed")
    actual = results(model, lazyshard.lightning.Strategy(), precision="bf16-mixed")
    assert_near(actual, expected, rtol=NARROW_TOLERANCE, atol=1e-3)
    assert model.dtypes == {torch.bfloat16}


@on_two_ranks
def test_options_reach_shard(folder):
    from integrations import lit

    model, precision = lit.Model(), lazyshard.MixedPrecision(torch.bfloat16)
    lit.fit(model, lazyshard.lightning.Strategy(mixed_precision=precision), epochs=1)
    assert model.dtypes == {torch.bfloat16} and model.net[0].weight.dtype == torch.float32
    with pytest.raises(TypeError, match="no option 'find_unused_parameters'"):
        lazyshard.lightning.Strategy(find_unused_parameters=True)


@pytest.mark.parametrize("save_last", [True, "link"])
@on_two_ranks
def test_model_checkpoint_rotates_and_resumes(folder, *, save_last):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from integrations import lit

    strategy = lazyshard.lightning.Strategy
    whole, first = lit.Model(), lit.Model()
    lit.fit(whole, strategy(), epochs=3)
    lit.fit(first, strategy(), callbacks=[ModelCheckpoint(folder, "{epoch}", save_last=save_last)])
    names = {"epoch=1.ckpt", "epoch=1.ckpt.optimizers", "last.ckpt"}
    names |= {"last.ckpt.optimizers"} if save_last is True else set()
    assert {path.name for path in folder.iterdir()} == names
    for shards in folder.glob("*.optimizers"):
        assert len(list(shards.glob("*/*.distcp"))) == 2
    assert_same(weights(lit.Model.load_from_checkpoint(folder / "last.ckpt")), weights(first))

    on_meta = dict(late=True, prepare=lambda module: module.to("meta"))
    for resumed in lit.Model(seed=1), lit.Model(**on_meta):
        trainer = lit.fit(resumed, strategy(), resume=folder / "last.ckpt", epochs=3)
        assert_same(weights(resumed), weights(whole))
        assert all_sharded([*resumed.parameters(), *moments(trainer.optimizers[0])])


@pytest.mark.parametrize("writer", ["ddp", "plugin"])
@on_two_ranks
def test_resumes_from_a_single_file(folder, *, writer):
    from lightning.pytorch.plugins import TorchCheckpointIO

    from integrations import lit

    class Plugin(TorchCheckpointIO):
        pass

    strategy, whole, resumed = lazyshard.lightning.Strategy, lit.Model(), lit.Model(seed=1)
    lit.fit(whole, "ddp")
    first = lit.fit(
        lit.Model(), "ddp" if writer == "ddp" else strategy(), epochs=1, plugins=Plugin()
    )
    first.save_checkpoint(folder / "one.ckpt")
    assert [path.name for path in folder.iterdir()] == ["one.ckpt"]
    lit.fit(resumed, strategy(), resume=folder / "one.ckpt")
    assert_near(weights(resumed), weights(whole))


@on_two_ranks
def test_validates_a_checkpoint_of_weights_alone(folder):
    from integrations import lit

    model, path = lit.Model(), folder / "weights.ckpt"
    trainer = lit.fit(model, lazyshard.lightning.Strategy(), epochs=1)
    trainer.save_checkpoint(path)
    trainer.save_checkpoint(path, weights_only=True)
    assert list(folder.iterdir()) == [path]
    fresh = lit.trainer(lazyshard.lightning.Strategy())
    actual = fresh.validate(lit.Model(seed=1), lit.loader(), ckpt_path=path, verbose=False)
    assert actual == trainer.validate(model, lit.loader(), verbose=False)
