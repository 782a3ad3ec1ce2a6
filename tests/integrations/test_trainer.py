"""`lazyshard.hf.Trainer`, beside the stock one under DDP."""

import os
from unittest import mock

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
    tiny_gpt2,
    token_rows,
    weights,
    with_lora,
)


def dataset(count, seed=0):
    return [{"input_ids": row, "labels": row} for row in token_rows(count, seed)]


def make(folder, model, stock=False, cls=None, keywords=None, **overrides):
    import transformers

    settings = dict(
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        adam_epsilon=1e-4,  # Or Adam turns the rounding noise of a zero gradient into a step.
        max_grad_norm=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), **settings | overrides)
    cls = cls or (transformers.Trainer if stock else lazyshard.hf.Trainer)
    data = dict(train_dataset=dataset(24), eval_dataset=dataset(5, seed=1))
    trainer = cls(model, arguments, **data, **keywords or {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(*args, resume=None, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.train(resume and str(resume))
    dist.barrier()  # Rank 0 may still be writing.
    return trainer


def results(trainer):
    return {
        "weights": weights(trainer.model),
        "log": [(e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e],
        "loss": trainer.evaluate()["eval_loss"],
        "logits": trainer.predict(dataset(5, seed=2)).predictions,
    }


MODELS = {"full": tiny_gpt2, "lora": lambda **options: with_lora(tiny_gpt2(**options))}


@pytest.mark.parametrize("kind", MODELS)
@on_two_ranks
def test_trains_evaluates_and_predicts_as_under_ddp(folder, *, kind):
    import transformers

    seen = []

    class Watch(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            seen.append(all_sharded(p.grad for p in model.parameters() if p.requires_grad))

    stock = trained(folder, MODELS[kind](), stock=True)
    assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    ours = trained(folder, MODELS[kind](), keywords={"callbacks": [Watch]})
    expected = results(stock)
    assert kind == "lora" or all(norm > 0.1 for _, norm in expected["log"])  # It clips.
    assert_near(results(ours), expected)
    assert seen == [True] * 4
    assert all_sharded([*ours.model.parameters(), *moments(ours.optimizer)])


@on_two_ranks
def test_bf16(folder):
    dtypes, model = set(), tiny_gpt2()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    expected = results(trained(folder, tiny_gpt2(), stock=True, bf16=True))
    actual = results(trained(folder, model, bf16=True))
    assert_near(actual, expected, rtol=NARROW_TOLERANCE, atol=1e-3)
    assert dtypes == {torch.bfloat16}


@on_two_ranks
def test_evaluates_in_bf16_without_training(folder):
    stock, ours = (make(folder, tiny_gpt2(), stock, bf16_full_eval=True) for stock in (True, False))
    assert_near(ours.evaluate()["eval_loss"], stock.evaluate()["eval_loss"])
    assert all_sharded(ours.model.parameters()) and ours.model.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", MODELS)
@on_two_ranks
def test_resumes_to_the_same_bits(folder, *, kind):
    whole = trained(folder, MODELS[kind](dropout=0.1), save_strategy="steps", save_steps=2)
    checkpoint = folder / "checkpoint-2"
    assert not (checkpoint / "optimizer.pt").exists()
    assert len(list((checkpoint / "optimizer_shards").glob("*.distcp"))) == 2
    resumed = trained(folder, MODELS[kind](dropout=0.1), resume=checkpoint)
    assert_same(weights(resumed.model), weights(whole.model))
    assert_same(moments(resumed.optimizer), moments(whole.optimizer))
    assert all_sharded([*resumed.model.parameters(), *moments(resumed.optimizer)])


@on_two_ranks
def test_resumes_a_stock_checkpoint(folder):
    stock = trained(folder, tiny_gpt2(), stock=True, save_strategy="steps", save_steps=2)
    resumed = trained(folder, tiny_gpt2(seed=1), resume=folder / "checkpoint-2")
    assert_near(weights(resumed.model), weights(stock.model))


@pytest.mark.parametrize("kind", MODELS)
@on_two_ranks
def test_saves_and_loads_the_best_model(folder, *, kind):
    import peft
    import transformers

    def read(path):
        if kind == "lora":
            return weights(peft.PeftModel.from_pretrained(tiny_gpt2(), path))
        return weights(transformers.AutoModelForCausalLM.from_pretrained(path))

    scores = iter([1, 3, 2, 0])
    trainer = trained(
        folder,
        MODELS[kind](),
        keywords={"compute_metrics": lambda _: {"score": next(scores)}},
        **dict(eval_strategy="steps", save_strategy="steps", eval_steps=1, save_steps=1),
        **dict(load_best_model_at_end=True, metric_for_best_model="score"),
    )
    trainer.save_model(str(folder / "final"))
    dist.barrier()
    best, last = read(folder / "checkpoint-2"), read(folder / "checkpoint-4")
    assert not all(torch.equal(best[name], last[name]) for name in best)
    assert_same(weights(trainer.model), best)
    assert_same(read(folder / "final"), best)
    assert all_sharded(trainer.model.parameters())


@on_two_ranks
def test_saving_adapters_does_not_copy_the_base(folder):
    from lazyshard._module.host_copies import weights_to_save

    state = weights_to_save(lazyshard.shard(MODELS["lora"]()))
    assert not any(lazyshard.is_sharded(t) for name, t in state.items() if "lora_" in name)
    assert all_sharded(t for name, t in state.items() if name.endswith("base_layer.weight"))


@on_two_ranks
def test_options_apply_unless_the_model_is_sharded(folder):
    def share(model):
        return lazyshard.local_shard(weight := model.lm_head.weight).numel() / weight.numel()

    options = {"shard_options": {"strategy": "no_shard"}}
    assert (
        share(trained(folder, None, keywords=options | {"model_init": lambda: tiny_gpt2()}).model)
        == 1
    )
    assert share(trained(folder, lazyshard.shard(tiny_gpt2()), keywords=options).model) == 0.5


@on_two_ranks
def test_adapters_added_after_shard_start_from_rank_0(folder):
    stock = trained(folder, with_lora(tiny_gpt2(), seed=dist.get_rank()), stock=True)
    ours = trained(folder, with_lora(lazyshard.shard(tiny_gpt2()), seed=dist.get_rank()))
    assert_near(weights(ours.model), weights(stock.model))


@on_two_ranks
def test_combines_with_a_stock_subclass(folder):
    import transformers

    class Both(lazyshard.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    stock, ours = (
        make(folder, tiny_gpt2(), cls=cls, predict_with_generate=True, generation_max_length=9)
        for cls in (transformers.Seq2SeqTrainer, Both)
    )
    assert_same(ours.predict(dataset(4)).predictions, stock.predict(dataset(4)).predictions)
    assert all_sharded(ours.model.parameters())


@on_two_ranks
def test_refuses_what_cannot_work(folder):
    import peft
    import transformers

    for name, value in ("fsdp", True), ("deepspeed", "zero3.json"):
        arguments = transformers.TrainingArguments(str(folder), use_cpu=True)
        setattr(arguments, name, value)  # The constructor would want GPUs and DeepSpeed.
        with pytest.raises(ValueError, match=f"lazyshard: {name} is set"):
            lazyshard.hf.Trainer(tiny_gpt2(), arguments)
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"),
        pytest.raises(ValueError, match="ACCELERATE_USE_FSDP is set"),
    ):
        make(folder, tiny_gpt2())
    with (
        mock.patch.object(transformers.TrainingArguments, "n_gpu", 2),
        pytest.raises(ValueError, match="DataParallel.*torchrun"),
    ):
        make(folder, tiny_gpt2())
    with pytest.raises(TypeError, match="no option 'stratgy'"):
        make(folder, tiny_gpt2(), keywords={"shard_options": {"stratgy": "no_shard"}})
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="'prompt_encoder.*would not be averaged"):
        make(folder, peft.get_peft_model(lazyshard.shard(tiny_gpt2()), prompts))
