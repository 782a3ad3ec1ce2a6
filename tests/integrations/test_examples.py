"""The examples of the integrations, run on the shared ranks."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launch import ROOT, run_example
from safetensors.torch import load_file

from integrations.common import as_under_torchrun, assert_near, tiny_gpt2


def run_quietly(name, *arguments):
    with (
        as_under_torchrun(),
        mock.patch("transformers.logging.set_verbosity_error"),  # These outlast the example.
        mock.patch("transformers.logging.disable_progress_bar"),
    ):
        return run_example(name, *arguments)


@pytest.mark.parametrize(
    "name, length, most, file",
    [
        ("hf_trainer", "--steps=10", 0.8 * math.log(32), "model.safetensors"),
        ("hf_accelerator", "--epochs=2", 2, "model/model.safetensors"),  # From about 8.
        ("lightning_strategy", "--epochs=2", 2, "checkpoints/epoch=1-step=16.ckpt"),
    ],
)
def test_learns_and_saves(world, tmp_path, name, length, most, file):
    output, _ = world(2).run(run_quietly, name, "--output", tmp_path, length, seconds=180)
    assert float(output.rpartition("loss: ")[2]) < most
    assert (tmp_path / file).is_file()


def save_tiny_model(folder):
    import tokenizers
    import transformers

    if dist.get_rank() == 0:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {symbol: index for index, symbol in enumerate(["<|endoftext|>", *alphabet])}
        transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
        tiny_gpt2(dropout=0.1, vocab_size=len(vocabulary)).save_pretrained(folder)


def test_lora_resumes_at_another_world_size(world, tmp_path):
    base, text = tmp_path / "base", tmp_path / "text.txt"
    text.write_text("The for statement runs its body once for each item. " * 8)
    world(2).run(save_tiny_model, base, seconds=180)

    def job(output, steps):
        options = "--model", base, "--text", text, "--length", 8, "--steps", steps
        return "lora", "--output", tmp_path / output, *options

    whole, _ = world(2).run(run_quietly, *job("whole", 4), seconds=180)
    world(2).run(run_quietly, *job("parts", 2))
    (resumed,) = world(1).run(run_quietly, *job("parts", 4), seconds=180)
    assert "step 1:" in whole and resumed.startswith("step 3:") and "The for statement" in resumed
    start, expected, actual = (
        load_file(tmp_path / folder / "model.safetensors")
        for folder in ("base", "whole/merged", "parts/merged")
    )
    assert start.keys() == expected.keys()
    assert not all(torch.allclose(start[name], expected[name], atol=1e-4) for name in start)
    assert_near(actual, expected)


def test_lora_mentions_lazyshard_on_four_lines():
    lines = (ROOT / "examples" / "lora.py").read_text().splitlines()
    uses = [line.strip().partition("(")[0] for line in lines if "lazyshard" in line]
    assert uses == ["import lazyshard", "lazyshard.shard", "lazyshard.load", "lazyshard.save"]
