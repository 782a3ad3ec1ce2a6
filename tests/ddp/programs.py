"""Stock DDP programs. Each trains, evaluates, saves and resumes, and knows nothing of lazyshard.

Each returns its numbers, and the models that should have been sharded.
"""

import copy
import functools

import torch
import torch.distributed as dist
from integrations.common import tiny_gpt2, token_rows, with_lora


def weights(model):
    return [tensor.detach().cpu().clone() for tensor in model.state_dict().values()]


def nanogpt(folder):
    rank = dist.get_rank()

    def run(steps, resume):
        model = tiny_gpt2(dropout=0.1, seed=rank)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
        if resume:
            saved = torch.load(folder / "ckpt.pt", map_location="cpu")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        scaler = torch.amp.GradScaler("cpu")
        model = torch.nn.parallel.DistributedDataParallel(model)
        raw, losses = model.module, []
        for step in steps:
            for micro in range(2):
                model.require_backward_grad_sync = micro == 1
                ids = token_rows(2, seed=100 * step + 10 * micro + rank)
                scaler.scale(model(ids, labels=ids).loss / 2).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
            if rank == 0:
                with torch.no_grad():
                    losses.append(model.eval()(ids, labels=ids).loss.item())
                model.train()
                saved = {"model": raw.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved, folder / "ckpt.pt")
        dist.barrier()
        return losses, raw

    first, _ = run(range(2), resume=False)
    second, model = run(range(2, 4), resume=True)
    return [first, second, weights(model)], [model]


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0"
    )


def texts(seed):
    return [" " + " ".join(f"w{i % 30 + 2}" for i in row) for row in token_rows(16, seed).tolist()]


def run_trainer(folder, make):
    """`make(**arguments)` gives a trainer."""
    arguments = dict(output_dir=str(folder / "run"), max_steps=3, save_steps=2, logging_steps=1)
    arguments |= dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, use_cpu=True)
    arguments |= dict(gradient_accumulation_steps=2, learning_rate=1e-2, adam_epsilon=1e-3)
    arguments |= dict(bf16=False, report_to=[], disable_tqdm=True)
    numbers = []
    for resume in None, str(folder / "run" / "checkpoint-2"):
        trainer = make(**arguments)
        trainer.train(resume_from_checkpoint=resume)
        dist.barrier()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        numbers += [losses, trainer.evaluate()["eval_loss"], weights(trainer.model)]
    trainer.save_model(str(folder / "final"))
    dist.barrier()
    import safetensors.torch

    (file,) = (folder / "final").glob("*.safetensors")
    reference = getattr(trainer, "ref_model", None)
    return [*numbers, safetensors.torch.load_file(file)], [
        *filter(None, [trainer.model, reference])
    ]


def trainer(folder):
    import transformers

    rows = [{"input_ids": row, "labels": row} for row in token_rows(16)]

    def make(**arguments):
        arguments = transformers.TrainingArguments(**arguments)
        return transformers.Trainer(
            tiny_gpt2(0.1), arguments, train_dataset=rows, eval_dataset=rows
        )

    return run_trainer(folder, make)


def closeness(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def trl_trainer(folder, kind, lora):
    import datasets
    import peft
    import transformers
    import trl

    if dist.get_rank() == 0:
        tiny_gpt2().save_pretrained(folder / "base")
    dist.barrier()
    columns, settings, more = {
        "SFT": ({"text": texts(0)}, {}, {}),
        "DPO": ({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}, {}, {}),
        "GRPO": (
            {"prompt": texts(0)},
            dict(beta=0.1, num_generations=2, max_completion_length=4),
            dict(reward_funcs=closeness),
        ),
    }[kind]
    data = datasets.Dataset.from_dict(columns)

    def make(**arguments):
        torch.manual_seed(0)
        adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return getattr(trl, f"{kind}Trainer")(
            model=transformers.AutoModelForCausalLM.from_pretrained(folder / "base"),
            args=getattr(trl, f"{kind}Config")(**arguments, **settings),
            train_dataset=data,
            eval_dataset=data.select(range(4)),
            processing_class=tokenizer(),
            peft_config=adapter if lora else None,
            **more,
        )

    numbers, models = run_trainer(folder, make)
    assert len(models) == 1 + (kind != "SFT" and not lora)
    return numbers, models


def accelerate_loop(folder):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, teacher = with_lora(tiny_gpt2()), tiny_gpt2(seed=1).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    loader = torch.utils.data.DataLoader(token_rows(16), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    teacher = accelerator.prepare_model(teacher, evaluation_mode=True)

    def epoch():
        for ids in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(ids).logits - teacher(ids).logits).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            return accelerator.gather_for_metrics(model(ids).logits)

    first = epoch()
    accelerator.save_state(folder / "state")
    accelerator.save_model(teacher, folder / "teacher")
    accelerator.wait_for_everyone()
    second = epoch()
    accelerator.load_state(folder / "state")
    return [first, second, epoch(), weights(model)], [model, teacher]


def lightning_ddp(folder):
    from integrations import lit

    lit.fit(lit.Model(), "ddp", epochs=1).save_checkpoint(folder / "last.ckpt")
    fitted = lit.fit(model := lit.Model(seed=1), "ddp", resume=folder / "last.ckpt")
    scores = fitted.validate(model, lit.loader(), verbose=False)
    return [scores, weights(model)], [model]


def unet_with_ema(folder):
    import accelerate
    import diffusers.training_utils

    accelerator = accelerate.Accelerator(cpu=True)
    torch.manual_seed(0)
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    unet = diffusers.UNet2DModel(
        8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    average = diffusers.training_utils.EMAModel(unet.parameters(), decay=0.5)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3, eps=1e-3)
    model, optimizer = accelerator.prepare(unet, optimizer)
    accelerator.register_for_checkpointing(average)
    torch.manual_seed(accelerator.process_index)
    samples = []
    for step in range(4):
        noise = torch.randn(2, 3, 8, 8)
        accelerator.backward((model(noise, step).sample - noise).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        if accelerator.is_main_process:
            average.store(unet.parameters())
            average.copy_to(unet.parameters())
            with torch.no_grad():
                samples.append(unet(noise, 0).sample)
            unet.save_pretrained(folder / "unet")
            average.restore(unet.parameters())
        accelerator.wait_for_everyone()
        if step in (1, 2):
            (accelerator.save_state if step == 1 else accelerator.load_state)(folder / "state")
    saved = diffusers.UNet2DModel.from_pretrained(folder / "unet")
    return [samples, weights(unet), weights(saved), copy.deepcopy(average.shadow_params)], [unet]


PROGRAMS = {
    f.__name__: f for f in (nanogpt, trainer, accelerate_loop, lightning_ddp, unet_with_ema)
}
PROGRAMS |= {
    f"trl_{kind.lower()}{'_lora' * lora}": functools.partial(trl_trainer, kind=kind, lora=lora)
    for kind in ("SFT", "DPO", "GRPO")
    for lora in (False, True)
}
