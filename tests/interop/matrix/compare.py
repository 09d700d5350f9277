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


def budget(wanted, bits):
    """Trained weights have outliers, which cost even an exact rounding to 16 levels more than the usual budget."""
    if bits != 4 or wanted.ndim != 2 or wanted.shape[1] % 128:
        return BUDGETS[bits]
    groups = wanted.float().reshape(-1, 128)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / 15).clamp_min(1e-30)
    rounded = ((groups - low) / step).round() * step + low
    return max(BUDGETS[bits], 1.02 * error(rounded.reshape(wanted.shape), wanted))


def check_weights(found, wanted, bits):
    """Raises unless every weight is within the budget, and, for a lossy format, some weight has changed."""
    errors = {name: error(found.get(name), tensor) for name, tensor in wanted.items()}
    doubtful = {name: value for name, value in errors.items() if value > BUDGETS[bits]}
    wrong = [f"{name} {value:.2g}" for name, value in doubtful.items() if value > budget(wanted[name], bits)]
    assert not wrong, f"{len(wrong)} weights are wrong: {', '.join(wrong[:3])}"
    assert bits == 16 or max(errors.values()) > 0.005, "no weight is quantised"
