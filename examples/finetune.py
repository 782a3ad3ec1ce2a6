"""Fine-tunes a pretrained language model on a text file, sharded over the ranks.

torchrun --nproc-per-node 2 examples/finetune.py --text book.txt --model distilbert/distilgpt2
"""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from tqdm import trange

import lazyshard

MB = 2**20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file; by default, Python's own manual")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    return args


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(
            f"{path} is not UTF-8 text (byte {error.start}). Convert it, for example with iconv."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def training_state(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    """Parameters, gradients and optimizer state."""
    for parameter, state in optimizer.state.items():
        yield from (t for t in (parameter, parameter.grad, *state.values()) if t is not None)


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {args.model!r}: {error}")
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if len(tokens) < args.length:
        sys.exit(f"The text has {len(tokens)} tokens. Give a longer one, or a --length up to that.")
    if args.length > (limit := getattr(model.config, "max_position_embeddings", args.length)):
        sys.exit(f"{args.model} takes a --length of at most {limit}.")
    sequences = tokens.unfold(0, args.length, args.length)
    rank = int(os.environ.get("RANK", 0))
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))

    lazyshard.shard(model.to(device).train())  # The one change.

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(rank)
    losses = []
    for _ in (progress := trange(args.steps, disable=rank != 0)):
        ids = sequences[torch.randint(len(sequences), (args.batch,))].to(device)
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")

    if rank == 0:
        state = list(training_state(optimizer))
        stored = sum(
            (lazyshard.local_shard(t) if lazyshard.is_sharded(t) else t).nbytes for t in state
        )
        few = max(1, args.steps // 4)
        start, end = sum(losses[:few]) / few, sum(losses[-few:]) / few
        print(f"loss: {start:.3f} at the start, {end:.3f} at the end")
        print(
            f"parameters, gradients and optimizer state: {stored / MB:.0f} MB a rank, "
            f"{sum(t.nbytes for t in state) / MB:.0f} MB unsharded"
        )
        print(f"gathered at most: {lazyshard.stats(model).peak_gathered_bytes / MB:.0f} MB")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
