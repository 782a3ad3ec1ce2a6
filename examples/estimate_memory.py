"""Estimates what training a 7B model takes on each rank, with no real memory and no GPU.

python examples/estimate_memory.py --ranks 8 64

Dispatch modes see the unsharded program, so the activations of a fake forward are also those of the
sharded one. The rest follows from the parameters' sizes.
"""

import argparse
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, LlamaConfig

GB = 2**30


def saved_for_backward(model: Any, tokens: int) -> int:
    """The bytes that a bfloat16 forward leaves for its backward. Weights are saved lazily."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    ids = torch.zeros(1, tokens, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(ids, labels=ids, use_cache=False)
    for parameter in model.parameters():
        storages.pop(id(parameter.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 64])
    parser.add_argument("--tokens", type=int, default=2048, help="in one rank's batch")
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()

    config = LlamaConfig(num_hidden_layers=args.layers)
    with FakeTensorMode():
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        activations = saved_for_backward(model, args.tokens)
    count = sum(p.numel() for p in model.parameters())
    block = sum(p.nbytes for p in model.model.layers[0].parameters())

    print(f"{count / 1e9:.1f}B parameters; AdamW in float32, MixedPrecision(torch.bfloat16)")
    print(f"{'ranks':>6}{'shards GB':>12}{'in flight':>12}{'activations':>14}{'total':>9}")
    for ranks in args.ranks:
        shards = 4 * 4 * count / ranks  # Parameters, gradients and two moments.
        in_flight = 3 * block  # Two blocks in the window, and one block's dense gradients.
        sizes = shards, in_flight, activations, shards + in_flight + activations
        print(f"{ranks:6}" + "".join(f"{n / GB:{w}.1f}" for n, w in zip(sizes, (12, 12, 14, 9))))


if __name__ == "__main__":
    main()
