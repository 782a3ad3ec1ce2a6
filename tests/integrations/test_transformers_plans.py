"""Transformers' own tensor and expert plans, with lazyshard in FSDP2's place."""

import functools

import pytest
import torch.distributed as dist
from parallel.common import Run, assert_near, local_bytes
from torch.distributed.tensor import DTensor

from integrations.common import all_sharded, as_under_torchrun, token_rows


def backward(rank, ranks, model, seed):
    rows = token_rows(4, seed).chunk(ranks)[rank]
    model(rows, labels=rows).loss.backward()


def check_plan(folder, family, sizes):
    import transformers
    from transformers.distributed import DistributedConfig

    import lazyshard.hf

    kind = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(
        family, vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=4,
    )  # fmt: skip
    if dist.get_rank() == 0:
        kind.from_config(config).save_pretrained(folder / "base")
    dist.barrier()

    def start(**sizes):
        with as_under_torchrun():
            model = lazyshard.hf.from_pretrained(
                kind, folder / "base", distributed_config=DistributedConfig(**sizes)
            )
        replica = dist.get_rank() // sizes.get("tp_size", 1)
        return Run(model.train(), functools.partial(backward, replica, sizes["fsdp_size"]))

    plain = Run(kind.from_pretrained(folder / "base").train(), functools.partial(backward, 0, 1))
    run = start(**sizes)
    assert_near(run.train(range(2)), plain.train(range(2)))
    parameters = list(run.model.parameters())
    assert any(isinstance(p, DTensor) for p in parameters)
    assert all_sharded([*parameters, *run.moments()])
    assert 2 * sum(lazyshard.local_shard(p).nbytes for p in parameters) <= local_bytes(parameters)
    run.model.save_pretrained(folder / "exported")
    assert_near(Run(kind.from_pretrained(folder / "exported"), None).weights(), plain.weights())
    options = dict(max_new_tokens=1 + dist.get_rank() // sizes.get("tp_size", 1), do_sample=False)
    assert_near(*(each.model.generate(token_rows(1), **options) for each in (run, plain)))
    run.save(folder / "saved")
    assert_near(start(fsdp_size=4).load(folder / "saved").train([2]), plain.train([2]))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", dict(tp_size=2, fsdp_size=2)), ("mixtral", dict(ep_size=2, fsdp_size=4))],
)
def test_a_distributed_config_trains_and_resumes_at_another_size(world, tmp_path, family, sizes):
    world(4).run(check_plan, tmp_path, family, sizes, seconds=180)
