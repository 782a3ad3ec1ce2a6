"""A sharded model beside a plain one whose gradients are averaged by hand."""

import copy

from cases.common import Net
from parity import Env, averaging_by_hand

import lazyshard


class Twins:
    def __init__(self, features=(), model=None, **options):
        model = model or Net(depth=3)
        self.env = Env(True, "", features)
        self.plain = Env(False, "", features).wrap(copy.deepcopy(model))
        self.sharded = self.env.wrap(model, **options)

    def averaging(self):
        """For the plain model, whose backward is an empty round of the sharded one."""
        return averaging_by_hand([self.plain])


def weights(model):
    return [lazyshard.full_tensor(p).cpu() for p in model.parameters()]


def gradients(model):
    return [
        None if p.grad is None else lazyshard.full_tensor(p.grad).cpu() for p in model.parameters()
    ]
