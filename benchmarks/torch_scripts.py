"""What users run today: load, mask with torch, save. Usage: torch_scripts.py METHOD INPUT OUTPUT."""

import sys
from itertools import combinations, product

import torch
from safetensors.torch import load_file, save_file


def choices(n, m):
    return torch.tensor([[i in kept for i in range(m)] for kept in combinations(range(m), n)]).float()


def rows(weight):
    """Input channels last, everything else in rows."""
    return weight.movedim(1, -1).reshape(-1, weight.shape[1])


def masked(weight, mask):
    return weight.mul_(mask.reshape(weight.movedim(1, -1).shape).movedim(-1, 1))


def pattern_matmul(weight):
    """Apex ASP's method: score every allowed mask with one matrix product."""
    table = choices(2, 4)
    return masked(weight, table[(rows(weight).reshape(-1, 4).float().abs() @ table.T).argmax(1)].bool())


def topk(weight, n=2, m=4):
    groups = rows(weight).reshape(-1, m)
    kept = groups.abs().topk(n, dim=1, sorted=False).indices
    return masked(weight, torch.zeros_like(groups, dtype=torch.bool).scatter_(1, kept, True))


def torch_ao(weight):
    from torch.ao.pruning import WeightNormSparsifier

    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(rows(weight))
    sparsifier = WeightNormSparsifier(sparsity_level=1.0, sparse_block_shape=(1, 4), zeros_per_block=2)
    sparsifier.prepare(torch.nn.Sequential(layer), [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    return masked(weight, layer.parametrizations.weight[0].mask.bool())


def in_blocks(weight, choose):
    blocks = weight.reshape(weight.shape[0] // 4, 4, weight.shape[1] // 4, 4, -1).permute(0, 2, 4, 1, 3)
    mask = choose(blocks.reshape(-1, 16).float().abs()).reshape(blocks.shape)
    return weight.mul_(mask.permute(0, 3, 1, 4, 2).reshape(weight.shape))


BLOCK_MASKS = torch.tensor(list(product(choices(2, 4).tolist(), repeat=4)))
BLOCK_MASKS = BLOCK_MASKS[(BLOCK_MASKS.sum(1) == 2).all(1)].reshape(90, 16)


def best_blocks(cells):
    return BLOCK_MASKS.bool()[(cells @ BLOCK_MASKS.T).argmax(1)]


def greedy_blocks(cells):
    mask = torch.zeros_like(cells, dtype=torch.bool)
    in_row, in_column = torch.zeros(2, len(cells), 4, dtype=torch.uint8)
    for cell in cells.argsort(1, descending=True).split(1, dim=1):
        fits = (in_row.gather(1, cell // 4) < 2) & (in_column.gather(1, cell % 4) < 2)
        mask.scatter_(1, cell, fits)
        in_row.scatter_add_(1, cell // 4, fits.byte())
        in_column.scatter_add_(1, cell % 4, fits.byte())
    return mask


def torch_prune(weights, method):
    from torch.nn.utils import prune

    layers = [torch.nn.ParameterDict({"weight": weight}) for weight in weights]
    if method == "global":
        prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=0.7)
    for layer in layers:
        if method != "global":
            (prune.l1_unstructured if method == "layer" else prune.random_unstructured)(layer, "weight", 0.7)
        prune.remove(layer, "weight")
    return [layer.weight.data for layer in layers]


PER_WEIGHT = {
    "matmul": pattern_matmul,
    "topk": topk,
    "torch.ao": torch_ao,
    "1:4": lambda weight: topk(weight, 1, 4),
    "4:8": lambda weight: topk(weight, 4, 8),
    "2d_best": lambda weight: in_blocks(weight, best_blocks),
    "2d_greedy": lambda weight: in_blocks(weight, greedy_blocks),
}

if __name__ == "__main__":
    method, source, target = sys.argv[1:]
    is_safetensors = source.endswith(".safetensors")
    state = load_file(source) if is_safetensors else torch.load(source)
    names = [name for name, t in state.items() if t.ndim >= 2 and t.shape[0] % 8 == 0 and t.shape[1] % 16 == 0]
    weights = [state[name] for name in names]
    with torch.no_grad():
        pruned = map(PER_WEIGHT[method], weights) if method in PER_WEIGHT else torch_prune(weights, method)
        state.update(zip(names, pruned, strict=True))
    (save_file if is_safetensors else torch.save)(state, target)
