"""`lazyshard.hf.from_pretrained` beside Transformers' own."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launch import start_ranks
from ranks import rank_device

import lazyshard
from integrations.common import all_sharded, assert_near, assert_same
from lazyshard._module.sharding import Sharding

SMALL = dict(
    vocab_size=40, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
)
GROUPED = SMALL | dict(num_key_value_heads=2, head_dim=8)
# The model type and its settings, then the class that loads it and what that is given.
MODELS = {
    "llama, tied": ("llama", GROUPED | dict(tie_word_embeddings=True), "CausalLM", {}),
    "gemma in bfloat16": ("gemma", GROUPED, "CausalLM", dict(dtype=torch.bfloat16)),
    "a new head": ("llama", GROUPED, "SequenceClassification", dict(num_labels=3)),
    "a larger vocabulary": (
        "llama",
        GROUPED,
        "CausalLM",
        dict(vocab_size=50, ignore_mismatched_sizes=True),
    ),
    "no longer tied": ("llama", GROUPED, "CausalLM", dict(tie_word_embeddings=True)),
    "read in pieces": (
        "llama",
        GROUPED | dict(vocab_size=140_001),
        "CausalLM",
        dict(dtype=torch.float64),
    ),
    "gpt-neox": ("gpt_neox", SMALL, "CausalLM", {}),
    "mixtral": ("mixtral", GROUPED | dict(num_local_experts=3), "CausalLM", {}),
    "qwen3-moe": (
        "qwen3_moe",
        GROUPED | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8),
        "CausalLM",
        {},
    ),
}


def tensors_of(model):
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor.detach().cpu().clone() for name, tensor in named.items()}


def load_both_ways(name, folder):
    import transformers

    kind, settings, task, arguments = MODELS[name]
    if dist.get_rank() == 0:
        config = transformers.AutoConfig.for_model(kind, **settings, pad_token_id=0)
        source = transformers.AutoModelForCausalLM.from_config(config)
        source.generation_config.max_new_tokens = 7
        source.save_pretrained(folder, max_shard_size="8KB")
    dist.barrier()
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    stock = auto.from_pretrained(folder, **arguments)
    torch.manual_seed(0)
    options = {"device": rank_device()}
    model = lazyshard.hf.from_pretrained(auto, folder, shard_options=options, **arguments)
    assert all_sharded(model.parameters()) and not model.training
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {rank_device()}
    assert_same(tensors_of(model), tensors_of(stock))
    assert task != "CausalLM" or model.generation_config.max_new_tokens == 7
    if rank_device().type == "cpu":
        ids = torch.arange(1, 7)[None]
        for each in stock, model:
            each(ids).logits.float().square().mean().backward()
        for ours, theirs in zip(model.parameters(), stock.parameters()):
            tolerance = {} if ours.dtype != torch.bfloat16 else dict(rtol=2e-2, atol=1e-3)
            assert_near(lazyshard.full_tensor(ours.grad), theirs.grad, **tolerance)
    assert lazyshard.stats(model).private_bytes == 0


@pytest.mark.parametrize("name", MODELS)
def test_it_opens_what_transformers_does(world, name):
    with tempfile.TemporaryDirectory() as folder:
        world(3).run(load_both_ways, name, folder, transport="shm", seconds=120)


@pytest.mark.parametrize("name", ["llama, tied", "a new head"])
def test_onto_a_device(world, name):
    with tempfile.TemporaryDirectory() as folder:
        world(2, "sim").run(load_both_ways, name, folder, transport="peer", seconds=120)


def load_by_name():
    from transformers import AutoModelForSequenceClassification as Auto

    with pytest.raises(ValueError, match="device_map='auto' would spread"):
        lazyshard.hf.from_pretrained(Auto, "distilbert/distilgpt2", device_map="auto")
    with pytest.raises(TypeError, match="no option 'stratgy'"):
        lazyshard.hf.from_pretrained(Auto, "distilbert/distilgpt2", shard_options={"stratgy": 1})
    torch.manual_seed(dist.get_rank())
    model, news = lazyshard.hf.from_pretrained(
        Auto, "distilbert/distilgpt2", output_loading_info=True
    )
    assert set(news["missing_keys"]) == {"score.weight"} and lazyshard.stats(model).gathers == 0
    return lazyshard.full_tensor(model.score.weight)


def test_a_hub_name_and_a_new_head_under_any_seeds(world):
    assert_same(*world(2).run(load_by_name, seconds=180))


def test_several_new_tensors_under_each_ranks_own_hash_seed(tmp_path):
    source = f"""
import transformers
config = transformers.BertConfig(**{SMALL})
if rank == 0:
    transformers.BertModel(config).save_pretrained({str(tmp_path)!r})
dist.barrier()
for auto in transformers.AutoModelForMaskedLM, transformers.AutoModelForSequenceClassification:
    model = lazyshard.hf.from_pretrained(auto, {str(tmp_path)!r}, num_hidden_layers=4)
    assert all(lazyshard.is_sharded(p) and p.isfinite().all() for p in model.parameters())
"""
    for status, output in start_ranks(2, source):
        assert status == 0, output


def load_with_two_dtypes(folder):
    import transformers

    if dist.get_rank() == 0:
        config = transformers.T5Config(
            vocab_size=40, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2
        )
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    dist.barrier()
    auto = transformers.AutoModelForSeq2SeqLM
    with mock.patch.object(Sharding, "apply", autospec=True, side_effect=Sharding.apply) as apply:
        model = lazyshard.hf.from_pretrained(auto, folder, dtype=torch.float16)
    assert apply.call_count == 1  # Nothing stayed whole, to be sharded at the end.
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert_same(tensors_of(model), tensors_of(auto.from_pretrained(folder, dtype=torch.float16)))


def test_modules_that_are_kept_in_float32(world, tmp_path):
    world(2).run(load_with_two_dtypes, tmp_path, seconds=120)
