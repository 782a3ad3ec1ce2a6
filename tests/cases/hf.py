"""Transformers and PEFT models built from tiny configurations."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from cases.common import PROBE_IDS, VOCAB, placed, probe, sgd, tokens, train_lm, update

# With no end-of-sequence token, generation always runs for max_new_tokens.
TOKENS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=None)
DECODER = TOKENS | dict(
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
)


def llama():
    return LlamaForCausalLM(LlamaConfig(**DECODER))


def case_llama_gradient_checkpointing(env):
    """Train Llama with gradient checkpointing switched on."""
    model = llama()
    model.gradient_checkpointing_enable()
    model = env.wrap(model)
    return {"losses": train_lm(env, model), "logits": probe(model, PROBE_IDS).logits}


def case_gpt2_generate(env):
    """Train GPT-2, whose embeddings are tied, then generate greedily from per-rank prompts."""
    dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    size = dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, initializer_range=0.3)
    model = env.wrap(GPT2LMHeadModel(GPT2Config(**TOKENS, **size, **dropout)))
    losses = train_lm(env, model)
    return {"losses": losses, "ids": model.eval().generate(tokens(env, 9), max_new_tokens=6)}


def case_generate_uneven_lengths(env):
    """Generate a different number of tokens on each rank, then train on the result."""
    model = env.wrap(llama())
    opt = sgd(model, lr=0.05)
    ids = model.eval().generate(tokens(env, 0), max_new_tokens=2 + 3 * env.rank)
    loss = update(opt, model.train()(input_ids=ids, labels=ids).loss)
    return {"ids": ids, "loss": loss, "logits": probe(model, PROBE_IDS).logits}


def case_t5_generate(env):
    """Train T5 and generate, which calls the encoder on its own."""
    size = dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    config = T5Config(**TOKENS, **size, dropout_rate=0.0, decoder_start_token_id=0)
    model = env.wrap(T5ForConditionalGeneration(config))
    losses = train_lm(env, model)
    out = model.eval().generate(
        placed(PROBE_IDS), max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    return {"losses": losses, "ids": out.sequences, "logits": torch.stack(out.logits)}


def case_mixtral(env):
    """Train a Mixtral-style model on batches so small that the ranks hit different experts."""
    config = MixtralConfig(**DECODER, num_local_experts=8, output_router_logits=True)
    model = env.wrap(MixtralForCausalLM(config))
    opt, losses = sgd(model, lr=0.05), []
    for step in range(3):
        ids = tokens(env, step, (1, 3))
        losses.append(update(opt, model(input_ids=ids, labels=ids).loss))
    return {"losses": losses, "logits": probe(model, PROBE_IDS).logits}


def case_lora_merge_and_unload(env):
    """Train LoRA adapters on a frozen Llama, merge them in and use the merged model."""
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = env.wrap(get_peft_model(llama(), config))
    losses = train_lm(env, model)
    merged = model.merge_and_unload()
    return {"losses": losses, "logits": probe(merged, PROBE_IDS).logits}


def case_resize_token_embeddings(env):
    """Add three tokens to the vocabulary after wrapping, then train on them."""
    model = env.wrap(llama())
    torch.manual_seed(7)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    opt, losses = sgd(model, lr=0.05), []
    for step in range(3):
        ids = tokens(env, step) + 3
        losses.append(update(opt, model(input_ids=ids, labels=ids).loss))
    return {"losses": losses, "logits": probe(model, PROBE_IDS + 3).logits}
