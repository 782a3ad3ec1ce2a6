"""The kernels behind SyncBatchNorm, which torch has for GPUs alone."""

import torch

_library = None


def _others(x):
    return [0, *range(2, x.dim())]


def _spread(values, x):
    return values.view(1, -1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    mean = x.mean(_others(x))
    return mean, ((x - _spread(mean, x)).square().mean(_others(x)) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total, shares = counts.sum(), counts[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return y if bias is None else y + _spread(bias, x)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *needed):
    total, moment = grad.sum(_others(x)), (grad * (x - _spread(mean, x))).sum(_others(x))
    return total, moment, moment * invstd, total.clone()


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, moment, counts):
    slope = _spread(invstd.square() * moment / counts.sum(), x)
    centred = grad - _spread(total / counts.sum(), x) - (x - _spread(mean, x)) * slope
    return centred * _spread(invstd if weight is None else invstd * weight, x)


def register():
    global _library
    _library = torch.library.Library("aten", "IMPL")
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            _library.impl(name, kernel, "PrivateUse1")
