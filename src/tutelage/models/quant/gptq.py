"""GPTQ (Frantar et al., 2023): quantize a matrix to minimise the error of its outputs, not of its entries.

With H the inputs' Hessian X^T X, the error of a row w rounded to q is (w - q) H (w - q). Inputs are rounded one
at a time, the strongest first (act-order), and the remaining ones compensate for each error. Groups and scales are
static, so the result has the plain layout, with no permutation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.packing import GROUP, QuantizedWeight, pack

BLOCK = 32  # inputs between updates of the rest of the matrix
_PEAKS = torch.linspace(-6.8, -9.8, 16).tolist()  # what a group's largest weight may become, before it is clamped


def round_to_int4(weight: Tensor, hessian: Tensor) -> QuantizedWeight:
    """weight [outputs, inputs], and H [inputs, inputs], which must be positive definite."""
    inputs, padding = weight.shape[1], -weight.shape[1] % GROUP
    weight, hessian = F.pad(weight, (0, padding)), torch.block_diag(hessian, hessian.diag().min() * torch.eye(padding))
    order = hessian.diag().argsort(descending=True)
    # H = R R^T with R upper triangular. R[i, i]^2 is what an error in input i costs once later inputs compensate.
    cholesky = torch.linalg.cholesky(hessian[order.flip(0)][:, order.flip(0)].double()).flip(0, 1).float()
    scales = _best_scales(weight, cholesky.diag().square()[order.argsort()])
    steps = scales.masked_fill(scales == 0, 1e-10).T[order // GROUP]
    integers = _round_in_turn(weight.T[order], steps, cholesky / cholesky.diag())[order.argsort()].T
    integers = integers.contiguous().unflatten(1, (-1, GROUP))
    return pack(integers, _refitted(weight, integers, scales, hessian), 4, inputs)


def _best_scales(weight: Tensor, costs: Tensor) -> Tensor:
    """For each group, the scale with the least weighted error: [outputs, groups]."""
    groups, costs = weight.unflatten(1, (-1, GROUP)), costs.view(-1, GROUP)
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    errors = []
    for peak in _PEAKS:
        scale = largest / peak + 1e-20
        errors.append((groups / scale).round_().clamp_(-8, 7).mul_(scale).sub_(groups).square_().mul_(costs).sum(2))
    return (largest.squeeze(2) / torch.tensor(_PEAKS)[torch.stack(errors).argmin(0)]).half().float()


def _round_in_turn(weight: Tensor, steps: Tensor, compensation: Tensor) -> Tensor:
    """Tensors have a row for each input. `compensation[i, j]` is the share of i's error that a later j absorbs."""
    integers, errors = torch.empty_like(weight), torch.empty_like(weight)
    for start in range(0, len(weight), BLOCK):
        stop = start + BLOCK
        wanted = torch.addmm(weight[start:stop], compensation[:start, start:stop].T, errors[:start])
        for i in range(start, stop):
            integers[i] = (wanted[i - start] / steps[i]).round_().clamp_(-8, 7)
            errors[i] = weight[i] - integers[i] * steps[i]
            wanted.addr_(compensation[i, start:stop], errors[i])
    return integers


def _refitted(weight: Tensor, integers: Tensor, scales: Tensor, hessian: Tensor) -> Tensor:
    """Given the integers, the scales are a least-squares problem. One sweep over the groups nearly solves it."""
    gradient, scales = (weight - (integers * scales[..., None]).flatten(1)) @ hessian, scales.clone()
    for group, own in enumerate(integers.unbind(1)):
        inputs = slice(group * GROUP, (group + 1) * GROUP)
        pull = own @ hessian[inputs]
        change = (gradient[:, inputs] * own).sum(1) / (pull[:, inputs] * own).sum(1).clamp_(min=1e-20)
        scales[:, group] += change
        gradient.addcmul_(pull, change[:, None], value=-1)
    return scales
