"""Fine-tunes a pretrained language model on a text file, sharded over the ranks.

torchrun --nproc-per-node 2 examples/finetune.py --text book.txt --model distilbert/distilgpt2
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import accelerate
import charset_normalizer
import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from tqdm import trange

import lazyshard

MB = 2**20
HELD_OUT = 8  # Sequences, at most.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a text file; by default, Python's own manual")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=2, help="sequences for each rank")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--ddp", action="store_true", help="train with DDP instead, to compare")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.ddp and "RANK" not in os.environ:
        parser.error("--ddp needs torchrun")
    return args


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if text is None:
        sys.exit(f"{path} is not a text file.")
    return "\n".join(str(text).splitlines())


def start_rank() -> torch.device:
    """Chooses this rank's device, and joins the others."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    backend = "gloo"  # It also serves ranks that share a GPU, which NCCL refuses.
    if device.type != "cpu":
        count = torch.accelerator.device_count()
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % count)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= count:
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    return device


def download_weights(name: str) -> str:
    """Returns their folder. Many models have them in two formats, and one is enough."""
    folder = huggingface_hub.snapshot_download(name, allow_patterns="model*.safetensors*")
    if not any(Path(folder).glob("model*.safetensors")):
        huggingface_hub.snapshot_download(name, allow_patterns="pytorch_model*.bin*")
    return folder


def load_sharded(name: str, device: torch.device) -> Any:
    """No rank ever holds the whole model: each reads its own part of the files."""
    config = transformers.AutoConfig.from_pretrained(name)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    lazyshard.shard(model, device=device)
    lazyshard.load(name if Path(name).is_dir() else download_weights(name), model)
    return model


def load_whole(name: str, device: torch.device) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device)


@torch.no_grad()
def evaluate(when: str, model: Any, tokenizer: Any, held_out: torch.Tensor) -> None:
    """One rank runs this alone. It reads the others' shards without their taking part."""
    model.eval()
    loss = sum(model(ids, labels=ids).loss.item() for ids in held_out.split(1)) / len(held_out)
    prompt = held_out[:1, : min(8, held_out.shape[1] // 2)]
    length = min(32, held_out.shape[1])
    sample = model.generate(prompt, max_length=length, do_sample=False, no_repeat_ngram_size=2)
    print(f"{when}: held-out loss {loss:.4f}; sample {tokenizer.decode(sample[0])!r}", flush=True)


def describe_memory(model: Any, optimizer: torch.optim.Optimizer, device: torch.device) -> str:
    state: list[Any] = [t for p, s in optimizer.state.items() for t in (p, p.grad, *s.values())]
    stored = sum((lazyshard.local_shard(t) if lazyshard.is_sharded(t) else t).nbytes for t in state)
    line = f"{stored / MB:.0f} MB of parameters, gradients and optimizer state"
    if lazyshard.is_sharded(state[0]):
        line += f", and up to {lazyshard.stats(model).peak_gathered_bytes / MB:.0f} MB gathered"
        line += f"; under DDP, {sum(t.nbytes for t in state) / MB:.0f} MB"
    if device.type != "cpu":
        line += f". The device's peak was {torch.accelerator.max_memory_allocated() / MB:.0f} MB"
    return line


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = start_rank()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = (load_whole if args.ddp else load_sharded)(args.model, device)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {args.model!r}: {error}")
    if args.length > (limit := getattr(model.config, "max_position_embeddings", args.length)):
        sys.exit(f"{args.model} takes a --length of at most {limit}.")
    tokens = torch.tensor(tokenizer(text)["input_ids"], device=device)
    if len(tokens) < 2 * args.length:
        sys.exit(f"The text has {len(tokens)} tokens. It needs twice --length, or more.")
    sequences = tokens.unfold(0, args.length, args.length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    spared = min(HELD_OUT, len(sequences) // 2)
    held_out, training = sequences[order[:spared]], sequences[order[spared:]]

    run = torch.nn.parallel.DistributedDataParallel(model) if args.ddp else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if rank == 0:
        evaluate("before", model, tokenizer, held_out)
    model.train()
    torch.manual_seed(rank)
    for _ in (progress := trange(args.steps, disable=rank != 0)):
        ids = training[torch.randint(len(training), (args.batch,))]
        optimizer.zero_grad()
        loss = run(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    lines = [describe_memory(model, optimizer, device)] * world
    if dist.is_initialized():
        dist.all_gather_object(lines, lines[rank])
    if rank == 0:
        evaluate("after", model, tokenizer, held_out)
        print("\n".join(f"rank {other}: {line}" for other, line in enumerate(lines)))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
