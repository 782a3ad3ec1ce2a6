"""Everyday training code in which every rank runs the same operations on its own data."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cases.common import (
    OUT,
    PROBE,
    PROBE_IDS,
    VOCAB,
    WIDTH,
    Block,
    Net,
    adam,
    batch,
    mse,
    not_on,
    placed,
    probe,
    sgd,
    tokens,
    tolerance,
    train,
    update,
)

# Loops and optimizers


def case_adamw_with_accumulation(env):
    """Train with AdamW and a schedule, accumulating two micro-batches per step."""
    model = env.wrap(Net())
    opt = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=4)
    for step in range(3):
        for micro in range(2):
            (mse(model, batch(env, 2 * step + micro)) / 2).backward()
        opt.step()
        opt.zero_grad()
        schedule.step()
    return {"probe": probe(model)}


def case_clip_grad_norm(env):
    """Clip gradients with the stock clip_grad_norm_ and log the norm it returns."""
    model = env.wrap(Net())
    opt, norms = sgd(model), []
    for step in range(3):
        mse(model, batch(env, step)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.3).item())
        opt.step()
        opt.zero_grad()
    return {"probe": probe(model), "norms": norms}


@tolerance(5e-3)
def case_muon(env):
    """Give the matrices to Muon, which orthogonalises whole updates, and the rest to SGD."""
    model = env.wrap(Net())
    matrices = [p for p in model.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if p.ndim != 2]
    muon, rest = torch.optim.Muon(matrices, lr=0.02), torch.optim.SGD(others, lr=0.1)
    for step in range(3):
        mse(model, batch(env, step)).backward()
        muon.step()
        rest.step()
        model.zero_grad()
    return {"probe": probe(model)}


def case_evaluate_before_making_optimizer(env):
    """Run a sanity evaluation first, and only then create the optimizer."""
    model = env.wrap(Net())
    before = probe(model)
    return {"before": before, "losses": train(env, model, sgd(model)), "after": probe(model)}


def case_gradual_unfreezing(env):
    """Start with only the biases trainable and unfreeze everything halfway through."""
    model = Net()
    for name, p in model.named_parameters():
        p.requires_grad_(name.endswith("bias"))
    model = env.wrap(model)
    opt = sgd(model)
    losses = train(env, model, opt, range(2))
    model.requires_grad_(True)
    return {"losses": losses + train(env, model, opt, range(2, 4)), "probe": probe(model)}


def case_gan(env):
    """Alternate two optimizers, freezing the critic while the generator learns."""
    generator, critic = env.wrap(Net()), env.wrap(Net(inputs=OUT, outputs=1))
    g_opt, c_opt, losses = sgd(generator), sgd(critic), []
    for step in range(3):
        noise, real = batch(env, step)
        fake = generator(noise)
        critic.requires_grad_(True)
        loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
        losses.append(update(c_opt, loss))
        critic.requires_grad_(False)
        losses.append(update(g_opt, F.softplus(-critic(fake)).mean()))
    return {"losses": losses, "probe": probe(generator)}


# Model structure


def case_tied_embeddings(env):
    """Use one matrix as both the token embedding and the output projection."""
    model = Net(outputs=VOCAB)
    model.stem = nn.Embedding(VOCAB, WIDTH)
    model.stem.weight = model.head.weight
    model = env.wrap(model)
    opt = sgd(model)
    for step in range(3):
        ids = tokens(env, step)
        update(opt, F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()))
    return {"probe": probe(model, PROBE_IDS)}


def case_weight_shared_between_blocks(env):
    """Let two different blocks share one weight matrix."""
    model = Net(depth=3)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model = env.wrap(model)
    return {"losses": train(env, model), "probe": probe(model)}


def case_weight_used_outside_its_module(env):
    """Decode with the transposed weights of the encoder blocks, read by their parent."""

    class Mirrored(Net):
        def forward(self, x):
            h = self.encode(x)
            for block in reversed(self.blocks):
                h = h + torch.tanh(h @ block.down.weight) @ block.up.weight
            return self.head(h)

    model = env.wrap(Mirrored())
    return {"losses": train(env, model), "probe": probe(model)}


def case_custom_method(env):
    """After training, get features from a method other than forward."""
    model = env.wrap(Net())
    train(env, model)
    with torch.no_grad():
        return {"features": model.encode(placed(PROBE))}


def case_scalar_parameter(env):
    """Learn a temperature held in a zero-dimensional parameter."""

    class Tempered(Net):
        def __init__(self):
            super().__init__()
            self.log_scale = nn.Parameter(torch.tensor(0.3))

        def forward(self, x):
            return super().forward(x) * self.log_scale.exp()

    model = env.wrap(Tempered())
    return {"losses": train(env, model), "probe": probe(model)}


def case_parameters_smaller_than_world(env):
    """Train parameters with one element, one row, or a size the ranks do not divide."""

    class Gated(Block):
        def __init__(self):
            super().__init__(hidden=7)
            self.gate = nn.Linear(WIDTH, 1)

        def forward(self, h):
            return super().forward(h) * self.gate(h).sigmoid()

    model = env.wrap(Net(Gated))
    return {"losses": train(env, model), "probe": probe(model)}


@tolerance(5e-3)
def case_mixed_dtypes(env):
    """Keep each block's linear layers in bfloat16 and its norm in float32."""

    class Mixed(Block):
        def __init__(self):
            super().__init__()
            self.up.bfloat16()
            self.down.bfloat16()

        def forward(self, h):
            return h + self.down(F.gelu(self.up(self.norm(h).bfloat16()))).float()

    model = env.wrap(Net(Mixed))
    return {"losses": train(env, model, adam(model)), "probe": probe(model)}


def case_weight_norm_and_spectral_norm(env):
    """Train layers reparametrised with weight_norm and spectral_norm."""
    model = Net()
    for block in model.blocks:
        parametrizations.weight_norm(block.up)
        parametrizations.spectral_norm(block.down)
    model = env.wrap(model)
    return {"losses": train(env, model), "probe": probe(model.eval())}


def case_lstm(env):
    """Train a two-layer nn.LSTM, which keeps its own list of its weights."""

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, WIDTH, num_layers=2, batch_first=True)
            self.head = nn.Linear(WIDTH, OUT)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.head(self.lstm(x.view(len(x), -1, 2))[0][:, -1])

    model = env.wrap(Recurrent())
    return {"losses": train(env, model, adam(model)), "probe": probe(model)}


def case_multihead_attention(env):
    """Train stock encoder layers, then evaluate on their fused path under inference_mode."""

    class Encoder(Net):
        def forward(self, x):
            return super().forward(x.view(len(x), -1, 2)).mean(1)

    def layer():
        return nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, "gelu", batch_first=True)

    model = env.wrap(Encoder(layer, inputs=2))
    losses = train(env, model)
    with torch.inference_mode():
        return {"losses": losses, "probe": model.eval()(placed(PROBE))}


def case_embedding_max_norm(env):
    """Train an embedding whose forward renormalises rows in place (same ids on all ranks)."""
    model = Net()
    model.stem = nn.Embedding(VOCAB, WIDTH, max_norm=1.0)
    model = env.wrap(model)
    opt, ids = sgd(model, lr=0.2), placed(PROBE_IDS[0])
    losses = [update(opt, mse(model, (ids, batch(env, step)[1]))) for step in range(4)]
    return {"losses": losses, "probe": probe(model, PROBE_IDS)}


@not_on("sim", "it has no sparse tensors")
def case_sparse_embedding(env):
    """Train an embedding that produces sparse gradients with plain SGD."""
    model = Net()
    model.stem = nn.Embedding(VOCAB, WIDTH, sparse=True)
    model = env.wrap(model)
    opt = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(3):
        update(opt, mse(model, (tokens(env, step, (6,)), batch(env, step)[1])))
    return {"probe": probe(model, torch.arange(VOCAB))}


# Autograd


class SquashedLinear(torch.autograd.Function):
    """Multiply by tanh(4 * weight), with a hand-written backward that needs the weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ torch.tanh(4 * weight).t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        squashed = torch.tanh(4 * weight)
        return grad @ squashed, (grad.t() @ x) * 4 * (1 - squashed.square())


def case_custom_autograd_function(env):
    """Pass a weight to a custom autograd.Function that saves it for backward."""

    class Squashed(Block):
        def forward(self, h):
            return h + self.down(F.gelu(SquashedLinear.apply(self.norm(h), self.up.weight)))

    model = env.wrap(Net(Squashed))
    return {"losses": train(env, model), "probe": probe(model)}


def case_two_forwards_with_checkpointing(env):
    """Score two inputs through checkpointed blocks before a single backward pass."""

    class Checkpointed(Net):
        def encode(self, x):
            h = self.stem(x)
            for block in self.blocks:
                h = checkpoint(block, h, use_reentrant=False)
            return h

    model = env.wrap(Checkpointed(outputs=1))
    opt, losses = sgd(model), []
    for step in range(3):
        better, worse = batch(env, step, size=12)[0].chunk(2)
        losses.append(update(opt, -F.logsigmoid(model(better) - model(worse)).mean()))
    return {"losses": losses, "probe": probe(model)}


def case_two_backwards_of_one_forward(env):
    """Backpropagate two losses from one forward pass with retain_graph."""
    model = env.wrap(Net())
    opt = sgd(model)
    for step in range(3):
        x, y = batch(env, step)
        out = model(x)
        F.mse_loss(out, y).backward(retain_graph=True)
        update(opt, F.cross_entropy(out, y.argmax(1)))
    return {"probe": probe(model)}


def case_gradient_penalty(env):
    """Penalise the norm of the input gradient, which needs create_graph."""
    model = env.wrap(Net(outputs=1))
    opt, losses = sgd(model, lr=0.05), []
    for step in range(3):
        x = batch(env, step)[0].requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        losses.append(update(opt, score.mean() + (slope.norm(dim=1) - 1).square().mean()))
    return {"losses": losses, "probe": probe(model)}


def case_autograd_grad_of_a_weight(env):
    """Balance two losses by the size of their local gradients at the last layer."""
    model = env.wrap(Net())
    opt, ratios = sgd(model), []
    for step in range(3):
        x, y = batch(env, step)
        out = model(x)
        main, extra = F.mse_loss(out, y), out.logsumexp(1).mean()
        (g_main,) = torch.autograd.grad(main, model.head.weight, retain_graph=True)
        (g_extra,) = torch.autograd.grad(extra, model.head.weight, retain_graph=True)
        ratios.append((g_main.norm() / g_extra.norm()).item())
        update(opt, main + 0.5 * ratios[-1] * extra)
    return {"ratios": ratios, "probe": probe(model)}


def case_l2_penalty_in_loss(env):
    """Add the squared norm of all parameters to the loss."""
    model = env.wrap(Net())
    opt, losses = sgd(model), []
    for step in range(3):
        loss = mse(model, batch(env, step))
        losses.append(update(opt, loss + 0.05 * sum(p.square().sum() for p in model.parameters())))
    return {"losses": losses, "probe": probe(model)}


# Reading and writing weights


def case_ema_of_deepcopy(env):
    """Deep-copy the model and keep the copy as a moving average of its weights."""
    model = env.wrap(Net())
    ema = copy.deepcopy(model).requires_grad_(False)
    opt = sgd(model)
    for step in range(3):
        update(opt, mse(model, batch(env, step)))
        with torch.no_grad():
            for average, p in zip(ema.parameters(), model.parameters()):
                average.lerp_(p, 0.3)
    return {"ema": probe(ema), "probe": probe(model)}


def case_clamp_weights(env):
    """Clamp every weight in place through .data after each step."""
    model = env.wrap(Net())
    opt = sgd(model)
    for step in range(3):
        update(opt, mse(model, batch(env, step)))
        for p in model.parameters():
            p.data.clamp_(-0.15, 0.15)
    return {"probe": probe(model)}


def case_init_after_wrapping(env):
    """Re-initialise the linear layers from a fixed seed after wrapping."""
    model = env.wrap(Net())
    torch.manual_seed(7)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
    return {"losses": train(env, model, sgd(model, lr=0.02)), "probe": probe(model)}


def case_save_state_dict(env):
    """Save the state_dict on every rank and load it into a model that was never wrapped."""
    model = env.wrap(Net())
    train(env, model)
    path = env.tmp / f"weights{env.rank}.pt"
    torch.save(model.state_dict(), path)
    restored = Net()
    restored.load_state_dict(torch.load(path))
    return {"probe": probe(restored)}


def case_count_flops(env):
    """Count the FLOPs of a forward and backward pass with a dispatch mode."""
    model = env.wrap(Net())
    opt = sgd(model)
    with FlopCounterMode(display=False) as counter:
        mse(model, batch(env, 0)).backward()
    opt.step()
    return {"kiloflops": counter.get_total_flops() / 1000, "probe": probe(model)}
