"""The shapes that a round can take, and parameters that change after `shard`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from cases.common import (
    OUT,
    PROBE,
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
    seeded,
    sgd,
    tokens,
    train,
    update,
)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def case_reentrant_checkpointing_of_a_shared_block(env):
    """The shared block's gradients arrive once from each nested backward."""

    class Looped(Net):
        def encode(self, x):
            h = self.stem(x)
            for index in 0, 1, 0, env.rank % 2:
                h = checkpoint(self.blocks[index], h, use_reentrant=True)
            return h

    model = env.wrap(Looped())
    return {"losses": train(env, model, sgd(model, lr=0.02)), "probe": probe(model)}


def case_a_rank_whose_graph_has_no_parameter(env):
    model = env.wrap(Net())
    opt = sgd(model)
    for step in range(3):
        idle = env.rank == step % env.world
        unrelated = torch.zeros((), device=env.device, requires_grad=True)
        update(opt, unrelated * 2 if idle else mse(model, batch(env, step)))
    return {"probe": probe(model)}


def case_accumulation_over_different_parameters(env):
    model = env.wrap(Net())
    x, _ = batch(env, 0)
    model.stem(x).sum().backward()
    missing = [p.grad is None for p in model.parameters()]
    mse(model, batch(env, 1)).backward()
    model.head(torch.full((WIDTH,), env.rank + 1.0, device=env.device)).sum().backward()
    return {"missing": missing, "gradients": gradients(model)}


def case_zeroed_and_hand_made_gradients(env):
    model = env.wrap(Net())
    opt = sgd(model)
    model.head.weight.grad = torch.full_like(model.head.weight, 0.1 * env.rank)
    for step in range(3):
        mse(model, batch(env, step)).backward()
        opt.step()
        opt.zero_grad(set_to_none=False)
    return {"probe": probe(model)}


def case_backward_into_some_inputs(env):
    model = env.wrap(Net())
    mse(model, batch(env, 0)).backward(inputs=[model.head.bias, model.stem.weight])
    return {"missing": [p.grad is None for p in model.parameters()], "gradients": gradients(model)}


def case_backward_from_a_parameter(env):
    model = env.wrap(Net())
    model.head.bias.backward(torch.arange(OUT, device=env.device) + env.rank * 1.0)
    return {"gradient": model.head.bias.grad.clone()}


def case_tensor_hooks_see_the_local_gradient(env):
    model, seen = env.wrap(Net()), []
    model.head.weight.register_hook(
        lambda grad: seen.append(grad.clone()) or grad.clamp(-0.05, 0.05)
    )
    return {"losses": train(env, model), "seen": torch.stack(seen), "probe": probe(model)}


def case_hessian_vector_product(env):
    model = env.wrap(Net())
    parameters = list(model.parameters())
    first = torch.autograd.grad(mse(model, batch(env, 0)), parameters, create_graph=True)
    sum((g * p.detach()).sum() for g, p in zip(first, parameters)).backward()
    return {"gradients": gradients(model)}


def case_collectives_inside_backward(env):
    """As in SyncBatchNorm, between gradients that the ranks do not all have."""

    class Synced(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            dist.all_reduce(grad)
            return grad / env.world

    model = env.wrap(Net(depth=3))
    opt = sgd(model)
    for step in range(3):
        x, y = batch(env, step)
        h = model.blocks[1](Synced.apply(model.stem(x)))
        h = model.blocks[0](h) if env.rank else h
        update(opt, (model.head(h) - y).square().mean())
    return {"probe": probe(model)}


def case_head_replaced_and_block_added(env):
    model = env.wrap(Net())
    train(env, model)
    model.head = placed(nn.Linear(WIDTH, OUT))
    model.blocks.append(Block())
    return {"losses": train(env, model), "probe": probe(model)}


def case_parameter_resized_through_data(env):
    model = env.wrap(Net())
    train(env, model)
    block = model.blocks[0]
    block.up.weight.data = block.up.weight.data[:10]
    block.up.bias.data = block.up.bias.data[:10].clone()
    block.down.weight.data = block.down.weight.data[:, :10]
    return {"losses": train(env, model), "probe": probe(model)}


def case_parametrization_added_later(env):
    model = env.wrap(Net())
    nn.utils.parametrizations.weight_norm(model.head)
    nn.utils.parametrizations.orthogonal(model.blocks[0].up, use_trivialization=False)
    return {"losses": train(env, model, sgd(model, lr=0.01)), "probe": probe(model)}


def case_lazy_module(env):
    model = Net()
    model.head = nn.LazyLinear(OUT)
    model = env.wrap(model)
    model(placed(PROBE))
    return {"losses": train(env, model), "probe": probe(model)}


def case_children_sharded_before_their_parent(env):
    model = Net()
    for block in model.blocks:
        env.wrap(block)
    model = env.wrap(model)
    return {"losses": train(env, model), "probe": probe(model)}


def case_two_models_share_a_layer(env):
    first, second = Net(), Net()
    second.stem = first.stem
    both = nn.ModuleList([env.wrap(first), env.wrap(second)])
    opt = sgd(both)
    for step in range(3):
        update(opt, mse(first, batch(env, step)) + mse(second, batch(env, step + 5)))
    return {"first": probe(first), "second": probe(second)}


def case_transposed_tie_through_storage(env):
    model = Net()
    model.blocks[0].down.weight = nn.Parameter(model.blocks[0].up.weight.data.t())
    model = env.wrap(model)
    return {"losses": train(env, model), "probe": probe(model)}


def case_channels_last(env):
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, OUT, 3), nn.Flatten()
    model = env.wrap(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    opt = adam(model)
    for step in range(3):
        images = placed(torch.randn(6, 3, 5, 5, generator=seeded(step + 10 * env.rank)))
        update(opt, mse(model, (images, batch(env, step)[1])))
    return {"weight": model[0].weight.detach().clone(), "strides": model[0].weight.stride()}


def case_odd_parameters(env):
    """Empty, integer, complex, double and strided ones."""

    class Odd(Net):
        def __init__(self):
            super().__init__()
            self.empty = nn.Parameter(torch.zeros(0, 3))
            self.order = nn.Parameter(torch.randperm(OUT), requires_grad=False)
            self.phase = nn.Parameter(torch.randn(OUT, dtype=torch.cfloat))
            self.wide = nn.Parameter(torch.randn(OUT, dtype=torch.double))
            self.strided = nn.Parameter(placed(torch.randn(2 * OUT))[::2])

        def forward(self, x):
            y = super().forward(x)[:, self.order] * self.phase
            return (y.real - y.imag + self.wide + self.strided + self.empty.sum()).float()

    model = env.wrap(Odd())
    return {"losses": train(env, model, adam(model)), "probe": probe(model)}


@not_on("sim", "it has no sparse tensors")
def case_sparse_gradients_on_some_ranks(env):
    model = Net()
    model.words = nn.EmbeddingBag(VOCAB, WIDTH, sparse=True)
    model = env.wrap(model)
    opt = torch.optim.SparseAdam(model.words.parameters(), lr=0.1, eps=1e-3)
    for step in range(3):
        weight = 1.0 if env.rank == step % env.world else 0.0
        if weight or not env.sharded:  # By hand, a missing sparse gradient cannot be averaged.
            ids = placed(torch.randint(VOCAB, (3, 4), generator=seeded(step)))
            loss = weight * model.head(model.words(ids)).square().mean()
        else:
            loss = 0 * model.head(torch.ones(WIDTH, device=env.device)).sum()
        update(opt, loss)
    return {"words": probe(model.words, tokens(env, 0))}


def case_gradients_larger_than_a_bucket(env):
    model = env.wrap(
        nn.Sequential(
            nn.Linear(8, 701), nn.Tanh(), nn.Linear(701, 523), nn.Tanh(), nn.Linear(523, OUT)
        )
    )
    opt = sgd(model, lr=0.01)
    for step in range(3):
        mse(model, batch(env, step)).backward()
        update(opt, mse(model, batch(env, step + 5)))
    return {"probe": probe(model)}


def case_float32_gradients_of_bfloat16_weights(env):
    """In bfloat16 the small gradients would be lost beside the large one."""
    model = nn.Linear(WIDTH, 3, bias=False, dtype=torch.bfloat16, device=env.device)
    model.weight.grad_dtype = torch.float32
    model = env.wrap(model)
    for size in 768.0, 0.75, 0.75, 0.75:
        model(placed(torch.full((1, WIDTH), size, dtype=torch.bfloat16))).sum().backward()
    return {"sum": model.weight.grad.clone(), "bytes": model.weight.grad.element_size()}


class WritesItsGradient(torch.autograd.Function):
    """As a layer with fused accumulation does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.add_(grad.t() @ ctx.x)
        return grad @ ctx.weight, None


def case_gradient_written_in_backward(env):
    model = env.wrap(Net())
    optimizer = sgd(model)
    for step in range(3):
        h = model.encode(batch(env, step)[0]).float()
        update(optimizer, WritesItsGradient.apply(h, model.head.weight).square().mean())
    return {"probe": probe(model)}


def case_gradients_that_the_program_holds(env):
    """Those of the head are views of one buffer, and that of the stem's bias is its own tensor."""
    model = env.wrap(Net())
    head, optimizer = list(model.head.parameters()), sgd(model)
    flat = placed(torch.zeros(sum(p.numel() for p in head)))
    for p, part in zip(head, flat.split([p.numel() for p in head])):
        p.grad = part.view(p.shape)
    model.stem.bias.grad = held = torch.zeros_like(model.stem.bias)
    seen = []
    for step in range(3):
        mse(model, batch(env, step)).backward()
        seen.append(torch.cat([flat, held]))
        optimizer.step()
        flat.zero_(), held.fill_(env.rank)
    return {"seen": torch.stack(seen), "probe": probe(model)}
