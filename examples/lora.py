"""Trains LoRA adapters on a pretrained language model, and exports the merged model.

torchrun --nproc-per-node 2 examples/lora.py --output lora-run --text book.txt

Run it again with more --steps, on any number of ranks, and it goes on from its checkpoint.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers

import lazyshard

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    add("--text", type=Path, help="a UTF-8 text file; by default, Python's own manual")
    add("--output", type=Path, default=Path("lora-run"), help="gets checkpoint/ and merged/")
    add("--steps", type=int, default=20, help="in all, counting those of earlier runs")
    add("--save-every", type=int, default=10, help="steps between checkpoints")
    add("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    add("--micro-batch", type=int, default=2, help="sequences in one forward")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--prompt", default="The for statement", help="what the trained model is to continue")
    args = parser.parse_args()
    if min(args.steps, args.save_every, args.batch, args.micro_batch, args.length - 1) < 1:
        parser.error("--length must be at least 2, and the other numbers at least 1")
    if args.batch % (WORLD * args.micro_batch):
        parser.error(f"--batch must be a multiple of {WORLD} ranks times --micro-batch")
    if not args.prompt:
        parser.error("--prompt must not be empty")
    return args


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text} as UTF-8 text: {error}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {args.model!r}: {error}")
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    limit = min(len(tokens), getattr(base.config, "max_position_embeddings", args.length))
    if args.length > limit:
        sys.exit(f"This model and text take a --length of at most {limit}.")
    sequences = tokens.unfold(0, args.length, args.length)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        count = torch.accelerator.device_count()
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % count)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count:
            dist.init_process_group("gloo")  # NCCL refuses ranks that share a GPU.

    torch.manual_seed(0)
    transposed = any(isinstance(module, transformers.Conv1D) for module in base.modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=transposed
    )
    model = peft.get_peft_model(base, config).eval()  # Dropout would depend on the rank count.
    model.register_buffer("steps_done", torch.tensor(0))  # So that the checkpoint holds it.
    lazyshard.shard(model, device=device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    checkpoint = args.output / "checkpoint"
    if (checkpoint / ".metadata").exists():  # It is written last.
        lazyshard.load(checkpoint, model, optimizer)

    steps_done = model.get_buffer("steps_done")
    for step in range(int(steps_done) + 1, args.steps + 1):
        # The batch depends on the step alone, so any number of ranks gives the same run.
        generator = torch.Generator().manual_seed(step)
        batch = sequences[torch.randint(len(sequences), (args.batch,), generator=generator)]
        micro_batches = batch[RANK::WORLD].to(device).split(args.micro_batch)
        losses = []
        for ids in micro_batches:
            loss = model(ids, labels=ids).loss / len(micro_batches)
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps_done.fill_(step)
        if RANK == 0:
            print(f"step {step}: loss {sum(losses):.3f}")
        if step % args.save_every == 0 or step == args.steps:
            lazyshard.save(checkpoint, model, optimizer)

    merged: Any = model.merge_and_unload()  # A write, so every rank makes it.
    if RANK == 0:  # Reads, which one rank may make alone.
        prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
        print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=16, do_sample=True)[0]))
        merged.save_pretrained(args.output / "merged")
        tokenizer.save_pretrained(args.output / "merged")
        print(f"The merged model is in {args.output / 'merged'}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
