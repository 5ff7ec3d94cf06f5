"""What speeds up a small model on CUDA, whose kernels take less time to run than to launch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from uvit.data.feed import Batch

WARM_UP_PASSES = 3


def can_replay(model: nn.Module) -> bool:
    """A user's block may decide things in Python, which a replay would skip; and warming up would move a buffer."""
    is_stock = all(type(layer).__module__.startswith(("torch.", "timm.", "uvit.")) for layer in model.modules())
    return is_stock and not list(model.buffers())


class Replay:
    """A forward and backward pass, recorded once as a CUDA graph. Dropout still follows the generator's seed."""

    def __init__(self, backward: Callable[[Batch], Tensor], batch: Batch, model: nn.Module) -> None:
        self.batch, self.graph = (batch[0].clone(), batch[1].clone()), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                backward(self.batch)
                model.zero_grad()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.loss = backward(self.batch)
        self.gradients = [(parameter, parameter.grad) for parameter in model.parameters()]

    def __call__(self, batch: Batch) -> Tensor:
        for recorded, new in zip(self.batch, batch, strict=True):
            recorded.copy_(new)
        self.graph.replay()
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        return self.loss
