"""Trains a small GPT-2 to count, with Hugging Face's Trainer.

torchrun --nproc-per-node 2 examples/hf_trainer.py --output trainer-run
"""

import argparse

import torch
import torch.distributed as dist
import transformers

from lazyshard.hf import Trainer  # In place of transformers.Trainer.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="trainer-run", help="gets checkpoints and the model")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    args = parser.parse_args()

    config = transformers.GPT2Config(
        vocab_size=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = (torch.arange(32)[:, None] + torch.arange(8)) % 32
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_steps=10,
        use_cpu=not torch.accelerator.is_available(),
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=args.resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()  # For from_pretrained.
    if trainer.is_world_process_zero():
        print(f"loss: {loss:.3f}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
