"""A user's loss on the parameters, when each rank holds only some of them."""

import copy
import logging

from torch import Tensor, nn
from torch.func import functional_call

from splatlab.distributed.ranks import Ranks
from splatlab.distributed.shards import Shards
from splatlab.errors import require
from splatlab.losses import learnt_parameters
from splatlab.splats.backend import ParameterLoss
from splatlab.splats.gaussians import Gaussians

log = logging.getLogger(__name__)


class ShardedLoss:
    """Gives this rank's part of the loss, whose gradient in the shard is that of the whole loss.

    A loss whose `over_splats` is "mean" or "sum" sees only the shard. Any other may relate splats
    to each other, so it sees them all, on the first rank's CPU.
    """

    def __init__(self, loss: ParameterLoss, ranks: Ranks) -> None:
        self._loss, self._ranks, self._shards = loss, ranks, Shards(ranks)
        self._reduction = getattr(loss, "over_splats", None)
        self._trained = list(learnt_parameters(loss).values())
        name = getattr(loss, "__name__", type(loss).__name__)
        require(
            self._reduction in (None, "mean", "sum"),
            f"{name}.over_splats must be 'mean' or 'sum', not {self._reduction!r}.",
        )
        if self._reduction is None:
            log.warning(
                "In each step, all splats are copied to the first rank's CPU for the loss %s. If "
                "it is a mean or a sum over splats, set its over_splats to 'mean' or 'sum'.",
                name,
            )

    def __call__(self, leaves: Gaussians) -> Tensor:
        total = sum(self._ranks.of_each(leaves.rows))
        part = self._of_shard(leaves, total) if self._reduction else self._on_host(leaves, total)
        self._ranks.all_reduce([p.grad for p in self._trained if p.grad is not None])
        return part

    def _of_shard(self, leaves: Gaussians, total: int) -> Tensor:
        if not leaves.rows:
            return leaves.means.sum()
        part = self._loss(leaves) * (leaves.rows / total if self._reduction == "mean" else 1)
        if self._trained:
            part.backward(inputs=self._trained, retain_graph=True)
        return part

    def _on_host(self, leaves: Gaussians, total: int) -> Tensor:
        whole = self._shards.gather(leaves._asdict(), total)
        part = leaves.means.new_zeros(())
        if self._ranks.rank:
            grads = self._shards.dealt()
        else:
            value = self._call_on_cpu(Gaussians(**whole).map(Tensor.requires_grad_))
            value.backward(inputs=[*whole.values(), *self._trained])
            grads = {name: leaf.grad for name, leaf in whole.items() if leaf.grad is not None}
            self._shards.deal(grads)
            grads = {name: self._shards.share(grad) for name, grad in grads.items()}
            part += value.item()
        for name, grad in grads.items():  # terms of value 0, which carry the gradient
            leaf = getattr(leaves, name)
            part = part + ((leaf - leaf.detach()) * grad.to(leaf).nan_to_num(0, 0, 0)).sum()
        return part

    def _call_on_cpu(self, whole: Gaussians) -> Tensor:
        """With copies of the loss's own tensors, through which their gradients flow back."""
        loss = self._loss
        if isinstance(loss, nn.Module):
            own: dict[str, Tensor] = dict(loss.named_parameters()) | dict(loss.named_buffers())
            return functional_call(loss, {name: t.cpu() for name, t in own.items()}, (whole,))
        attributes = getattr(loss, "__dict__", {}).items()
        if on_gpu := {name: t for name, t in attributes if isinstance(t, Tensor) and t.is_cuda}:
            loss = copy.copy(loss)
            vars(loss).update({name: tensor.cpu() for name, tensor in on_gpu.items()})
        return loss(whole)
