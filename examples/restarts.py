"""A job that saves in the background, is killed, and comes back where it last saved.

torchrun --nproc-per-node 2 --max-restarts 1 examples/restarts.py --output run --kill-at 25
torchrun --nproc-per-node 3 examples/restarts.py --output run --steps 60

The first ends on the very weights of a job that was never killed. The second goes on from there
with one more rank.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import lazyshard

WIDTH, BATCH = 32, 24


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, required=True, help="the checkpoint's folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--kill-at", type=int, help="the step at which the last rank dies, once")
    args = parser.parse_args()
    if "RANK" not in os.environ or args.save_every < 1:
        parser.error("run it under torchrun, with a --save-every of 1 or more")
    return args


def start_rank(attempt: int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator and torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {attempt}", store)  # torchrun's store outlives a restart.
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return device


def batch(step: int) -> Tensor:
    """This rank's part. It follows from the step, so it is right at any number of ranks."""
    rows = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    return rows[dist.get_rank() :: dist.get_world_size()]


def main() -> None:
    args = parse_arguments()
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    device, rank = start_rank(attempt), dist.get_rank()
    report = print if rank == 0 else lambda *_, **__: None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, WIDTH))
    lazyshard.shard(model, device=device)
    torch.manual_seed(rank)  # For dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

    extra: dict = {"scheduler": scheduler, "step": 0}
    if (args.output / ".metadata").exists():  # It appears when the first save is complete.
        lazyshard.load(args.output, model, optimizer, extra=extra)
        report(f"resumed after step {extra['step']} on {dist.get_world_size()} ranks", flush=True)

    for step in range(extra["step"] + 1, args.steps + 1):
        if (step, attempt, rank) == (args.kill_at, 0, dist.get_world_size() - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        x = batch(step).to(device)
        loss = (model(x) - x.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % args.save_every == 0 or step == args.steps:
            extra["step"] = step
            # The next save waits for this one, and so does the exit.
            lazyshard.save(args.output, model, optimizer, extra=extra, background=True)
            report(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
