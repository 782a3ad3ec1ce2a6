"""Files of whole tensors are the usual ones, and are written a tensor at a time."""

import contextlib
import copy
import io
import pickle
import weakref
from unittest import mock

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from cases.common import Net, adam
from integrations.common import on_two_ranks, tiny_gpt2
from ranks import on_ranks, rank_device
from torch import nn
from torch.testing import assert_close

import lazyshard
from checkpoint.common import train_alike
from lazyshard._module import host_copies


@contextlib.contextmanager
def holding_at_most(count):
    """Of the whole copies that the body makes, only so many are alive at once."""
    copies, read = [], host_copies.full_tensor

    def counted(tensor):
        whole = read(tensor)
        copies.append(weakref.ref(whole.untyped_storage()))
        assert sum(copy() is not None for copy in copies) <= count
        return whole

    with mock.patch.object(host_copies, "full_tensor", counted):
        yield
    assert len(copies) > 2 * count


def awkward():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    model.odd = nn.Parameter(torch.randn(3).bfloat16())
    model.scalar, model.none = nn.Parameter(torch.randn(())), nn.Parameter(torch.zeros(0, 2))
    return model.to(rank_device())


def check_safetensors(folder):
    plain, model = awkward(), lazyshard.shard(awkward())
    if dist.get_rank() == 1:
        with holding_at_most(1):
            safetensors.torch.save_model(model, folder / "ours é", metadata={"a": 'é"'})
        safetensors.torch.save_model(plain, folder / "stock", metadata={"a": 'é"'})
        ours, stock = (safetensors.safe_open(folder / n, "pt") for n in ("ours é", "stock"))
        assert ours.metadata() == stock.metadata()
        read = lambda file: {key: file.get_tensor(key) for key in list(file.keys())}
        assert_close(read(ours), read(stock), rtol=0, atol=0)
        views = lambda m: {"rows": m[0].weight.detach()[1:3], "bias": m[0].bias.detach()}
        assert safetensors.torch.save(views(model)) == safetensors.torch.save(views(plain))
        with pytest.raises(RuntimeError, match="share memory"):
            safetensors.torch.save_file(model.state_dict(), folder / "stock")
        with (
            mock.patch.object(host_copies, "read", side_effect=OSError("lost")),
            pytest.raises(OSError, match="lost"),
        ):
            safetensors.torch.save_file(views(model), folder / "stock")
        assert sorted(path.name for path in folder.iterdir()) == ["ours é", "stock"]
        assert_close(safetensors.torch.load_file(folder / "stock"), read(ours), rtol=0, atol=0)
    dist.barrier()


class Nesting:
    """It reduces tensors by itself, in the middle of a save."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        return {"pickled": pickle.dumps(self.tensor), "sum": copy.copy(self.tensor).sum().item()}


class Cloning(nn.Parameter):
    def __reduce_ex__(self, protocol):
        return nn.Parameter, (self.data.clone(),)


def check_torch_save(_folder):
    def state_of(model):
        views = [model[0].weight.detach()[1:, ::2].transpose(0, 1), model.odd.detach().expand(2, 3)]
        return model.state_dict(), list(model.parameters()), views

    plain = awkward().to(memory_format=torch.channels_last)
    model = lazyshard.shard(copy.deepcopy(plain))
    with holding_at_most(1):
        torch.save(state_of(model), data := io.BytesIO())
    loaded = torch.load(io.BytesIO(data.getvalue()))
    assert_close(loaded, state_of(plain), rtol=0, atol=0)
    assert loaded[0]["0.weight"].stride() == plain[0].weight.stride()
    assert loaded[0]["2.weight"].is_set_to(loaded[0]["3.weight"])
    assert all(type(p) is nn.Parameter and p.requires_grad for p in loaded[1])
    torch.save(Nesting(model[0].bias.detach()), data := io.BytesIO())
    nested = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
    assert_close(pickle.loads(nested.pickled), plain[0].bias.detach())
    layer = nn.ParameterList([Cloning(torch.full([99], 3.0, device=rank_device()))])
    torch.save(lazyshard.shard(layer)[0], data := io.BytesIO())
    assert torch.load(io.BytesIO(data.getvalue()), weights_only=False).unique().tolist() == [3]
    assert nested.sum == plain[0].bias.sum().item()


@pytest.mark.core
@pytest.mark.parametrize("check", [check_safetensors, check_torch_save])
@pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "c10d"), ("cpu", "shm"), ("sim", "peer")]
)
def test_a_plain_format(world, tmp_path, check, device, transport):
    world(2, device).run(check, tmp_path, transport=transport)


@on_ranks(2, ["shm"])
def test_an_optimizers_state_dict():
    optimizer = adam(model := lazyshard.shard(Net()))
    train_alike(model, optimizer, range(1))
    with holding_at_most(1):
        torch.save(optimizer.state_dict(), data := io.BytesIO())
    assert_close(torch.load(io.BytesIO(data.getvalue()))["state"], optimizer.state_dict()["state"])


def mixtral():
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, vocab_size=32)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def resnet():
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    return transformers.ResNetModel(config).to(memory_format=torch.channels_last)


def unet():
    import diffusers

    torch.manual_seed(0)
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    return diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)


def tensors_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


@pytest.mark.parametrize("build", [tiny_gpt2, mixtral, resnet, unet])
@on_two_ranks
def test_save_pretrained_writes_the_stock_files(folder, *, build):
    plain, model = build(), lazyshard.shard(build())
    for size in ["5GB", "2KB"] if dist.get_rank() == 0 else []:
        with holding_at_most(1):
            model.save_pretrained(folder / f"ours {size}", max_shard_size=size)
        plain.save_pretrained(folder / f"stock {size}", max_shard_size=size)
        ours, stock = folder / f"ours {size}", folder / f"stock {size}"
        assert_close(tensors_in(ours), tensors_in(stock), rtol=0, atol=0)
        assert (ours / "config.json").read_text() == (stock / "config.json").read_text()
        assert (len(list(ours.glob("*.safetensors"))) == 1) == (size == "5GB")
        opened = type(plain).from_pretrained(ours)
        assert_close(opened.state_dict(), plain.state_dict(), rtol=0, atol=0)
    dist.barrier()


@on_two_ranks
def test_fused_experts_are_not_copied_to_be_split(folder):
    model = lazyshard.shard(mixtral())
    fused = model.model.layers[0].mlp.experts.gate_up_proj
    if dist.get_rank() == 0:
        with torch.profiler.profile(profile_memory=True) as profile:
            model.save_pretrained(folder)
        copies = [e.cpu_memory_usage for e in profile.events() if e.name == "aten::clone"]
        assert max(copies, default=0) <= fused.nbytes // len(fused)
    dist.barrier()


@on_two_ranks
def test_the_trainers_saves(folder):
    import transformers

    import lazyshard.hf

    alone = lambda: holding_at_most(1) if dist.get_rank() == 0 else contextlib.nullcontext()
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    trainer = lazyshard.hf.Trainer(tiny_gpt2(), arguments)
    with alone():
        trainer.save_model(folder / "trainer")
    accelerator = lazyshard.hf.Accelerator(cpu=True)
    model = accelerator.prepare(tiny_gpt2())
    with alone():
        accelerator.save_model(model, folder / "accelerator")
    with alone():
        accelerator.save_state(folder / "state")
    dist.barrier()
    for name in "trainer", "accelerator", "state":
        lazyshard.load(folder / name, opened := tiny_gpt2(seed=1))
        assert_close(opened.state_dict(), tiny_gpt2().state_dict(), rtol=0, atol=0)


@on_two_ranks
def test_a_lightning_checkpoint(folder):
    from integrations import lit

    trainer = lit.fit(model := lit.Model(), lazyshard.lightning.Strategy(), epochs=1)
    with holding_at_most(1) if dist.get_rank() == 0 else contextlib.nullcontext():
        trainer.save_checkpoint(folder / "last.ckpt")
    assert_close(torch.load(folder / "last.ckpt")["state_dict"], model.state_dict())
