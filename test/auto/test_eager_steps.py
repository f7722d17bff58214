"""Steps run eagerly where that fits, and go back to their plans where it does not."""

import pytest
import torch
from driving import lines_if_all_is_the_same, stack, train
from loops import complaints, KIB, MIB, needs_offloading


ROWS, LIMIT, LATE = 512, 4 * MIB, 6


def runs(device, change, limit=LIMIT, is_capped=True):
    """Whether each step ran eagerly, and the limit's messages."""
    is_eager = []

    def script():
        model, held = stack(device, count=4), []

        def loss_of(step):
            rows, forwards = change(step, model, held) or (ROWS, 1)
            inputs = (torch.randn(rows, 16).to(device.name) for _ in range(forwards))
            outputs = [model(x) for x in inputs]
            is_eager.append(all("Add" in y.grad_fn.name() for y in outputs))
            return sum(y.square().mean() for y in outputs)

        is_eager.clear()
        return train(model, loss_of, LATE + 2)

    _, messages = lines_if_all_is_the_same(script, limit, device if is_capped else None)
    return is_eager, complaints(messages)


def test_only_with_room_to_spare(device):
    assert runs(device, lambda *_: None) == ([False] * 3 + [True] * 5, [])


@pytest.mark.only_on("sim")
def test_not_where_eager_mode_would_run_out(device):
    assert runs(device, lambda *_: None, 1400 * KIB) == ([False] * 8, [])


def a_larger_batch(step, model, held):
    return (3 * ROWS, 1) if step == LATE else None


def more_forwards(step, model, held):
    return (ROWS, 4) if step == LATE else None


def less_room(step, model, held):
    if step == LATE:
        device = next(model.parameters()).device
        held.append(torch.empty(2600 * KIB, dtype=torch.uint8, device=device))


@needs_offloading
@pytest.mark.parametrize("change", [a_larger_batch, more_forwards, less_room])
def test_a_step_that_would_not_fit_eagerly_still_fits(device, change):
    is_eager, messages = runs(device, change)
    assert (is_eager[LATE - 1 : LATE + 1], messages) == ([True, False], [])


@pytest.mark.only_on("sim")
def test_thawed_layers_are_planned_first(device):
    def thaw(step, model, held):
        for block in model:
            block.up.requires_grad_(step >= LATE)

    is_eager, messages = runs(device, thaw)
    assert (is_eager[LATE - 1 :], messages) == ([True, False, False], [])


def test_an_eager_step_that_passes_the_limit_gets_a_warning(device):
    def spike(step, model, held):
        if step == LATE + 1:
            torch.empty(LIMIT, dtype=torch.uint8, device=device.name)

    is_eager, messages = runs(device, spike, is_capped=False)
    assert is_eager[LATE] and len(messages) == 1 and "over the" in messages[0]
