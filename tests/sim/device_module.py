"""`torch.sim`: what torch and other libraries look for in a device's module."""

import contextlib

import torch

Stream, Event = torch.Stream, torch.Event
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    torch.accelerator.set_device_index(device)


def device(device):
    return contextlib.nullcontext()


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def get_amp_supported_dtype():
    return [torch.half, torch.bfloat16]


def manual_seed(seed):
    torch.ops.sim.default_generator().manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device="sim"):
    return torch.ops.sim.default_generator().get_state()


def set_rng_state(state, device="sim"):
    torch.ops.sim.default_generator().set_state(state)
