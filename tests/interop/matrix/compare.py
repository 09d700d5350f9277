"""How far a loaded weight may be from the source's. Both loaders' judges use it."""

import torch

# The relative error of any 32 rows. NF3 has 0.19, MXFP4 0.12, and FP8 0.03.
BUDGETS = {3: 0.26, 4: 0.17, 8: 0.05, 16: 0.0}


def error(found, wanted):
    if found is None or found.shape != wanted.shape:
        return float("inf")
    has_bands = wanted.ndim > 1 and wanted.shape[-2] % 32 == 0
    width = 32 * wanted.shape[-1] if has_bands else max(wanted.numel(), 1)
    difference, size = (
        values.reshape(-1, width).norm(dim=1) for values in (found.float() - wanted.float(), wanted.float())
    )
    errors = (difference / size.clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def exact_roundings(wanted, bits):
    """`wanted` rounded to the nearest of evenly spaced levels: with 4 bits in groups of 128, and with 8 by rows."""
    width = 128 if bits == 4 else wanted.shape[1]
    if wanted.shape[1] % width:
        return
    groups = wanted.float().reshape(-1, width)
    steps = 2**bits - 1
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / steps).clamp_min(1e-30)
    yield ((groups - low) / step).round() * step + low
    step = (2 * torch.maximum(-low, high) / steps).clamp_min(1e-30)
    yield (groups / step).round().clamp(max=steps // 2) * step


def budget(wanted, bits):
    """Trained weights have outliers, which cost even an exact rounding to integers more than the usual budget."""
    if bits not in (4, 8) or wanted.ndim != 2:
        return BUDGETS[bits]
    errors = [error(rounded.reshape(wanted.shape), wanted) for rounded in exact_roundings(wanted, bits)]
    return max(BUDGETS[bits], 1.02 * max(errors, default=0))


def check_weights(found, wanted, bits):
    """Raises unless every weight is within the budget, and, for a lossy format, some weight has changed."""
    errors = {name: error(found.get(name), tensor) for name, tensor in wanted.items()}
    doubtful = {name: value for name, value in errors.items() if value > BUDGETS[bits]}
    wrong = [f"{name} {value:.2g}" for name, value in doubtful.items() if value > budget(wanted[name], bits)]
    assert not wrong, f"{len(wrong)} weights are wrong: {', '.join(wrong[:3])}"
    assert bits == 16 or max(errors.values()) > 0.005, "no weight is quantised"
