import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, ndimage, stats

from lightning_hypertune.knobs import image_ops
from lightning_hypertune.knobs.augment import AUGMENTATIONS, IMAGE, Augment

HALF = {name: spec.high / 2 for name, spec in AUGMENTATIONS.items()}
ALONE = [name for name in AUGMENTATIONS if name != "cutout_holes"]
YIQ = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])


def images(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def run(batch, *names, **strengths):
    torch.manual_seed(0)
    return Augment(*names, **strengths)(batch)


def assert_uniform(sample, low, high):
    assert low - 1e-9 <= sample.min() and sample.max() <= high + 1e-9
    assert stats.kstest(np.ravel(sample), "uniform", (low, high - low)).pvalue > 1e-3


def test_it_holds_what_was_named_and_has_no_state():
    assert Augment().strengths == dict.fromkeys(IMAGE, 0.0)
    augment = Augment("hue", "mixup", rotation=10)
    assert copy.deepcopy(augment).strengths == {"hue": 0.0, "mixup": 0.0, "rotation": 10.0}
    assert not augment.state_dict()
    assert {name for name, spec in AUGMENTATIONS.items() if spec.geometric} == {
        "rotation",
        "translation",
        "mixup",
    }


def test_it_is_the_identity_at_zero_and_in_eval_mode():
    batch = images(4, 3, 8, 8)
    assert run(batch, *AUGMENTATIONS) is batch
    state = torch.get_rng_state()
    assert Augment(**HALF).eval()(batch) is batch
    assert torch.equal(torch.get_rng_state(), state)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.fixed_dictionaries({n: st.just(0.0) | st.floats(0, spec.high) for n, spec in AUGMENTATIONS.items()}),
    st.sampled_from([(3, 3, 5, 7), (2, 1, 6, 4), (1, 4, 1, 1), (4, 5, 3), (0, 3, 4, 4)]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.booleans(),
)
def test_any_strengths_keep_the_input_its_form_and_the_random_stream(strengths, shape, dtype, transposed):
    batch = images(*shape).to(dtype)
    batch = batch.mT if transposed else batch
    before = batch.clone()
    run(batch, *AUGMENTATIONS)
    state = torch.get_rng_state()
    augment = Augment(*AUGMENTATIONS)
    augment.strengths.update(strengths)
    torch.manual_seed(0)
    out = augment(batch)
    assert (out.shape, out.dtype) == (batch.shape, dtype) and out.isfinite().all()
    assert torch.equal(batch, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ALONE)
def test_each_example_has_its_own_draw_and_the_input_is_kept(name):
    batch = images(32, 3, 30, 30) if name == "mixup" else images(1, 3, 30, 30).repeat(32, 1, 1, 1)
    before = batch.clone()
    change = run(batch, **{name: HALF[name]}) - batch
    assert len(change.flatten(1).unique(dim=0)) > 24
    assert torch.equal(batch, before)


@pytest.mark.parametrize("name", [name for name in ALONE if not AUGMENTATIONS[name].integer])
def test_the_output_is_smooth_in_the_strength_and_continuous_at_zero(name):
    batch = images(8, 3, 12, 10)

    def at(strength):
        return run(batch, **HALF | {"cutout_size": 2, name: strength})

    coarse, fine = ((at(HALF[name] + step) - at(HALF[name] - step)) / (2 * step) for step in (1e-6, 1e-7))
    assert coarse.norm() > 0.1
    torch.testing.assert_close(coarse, fine, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(at(1e-10), at(0))


def test_rotation_and_shift_match_scipy_on_a_non_square_image():
    batch, degrees = images(3, 2, 9, 14), torch.tensor([25.0, -10.0, 0.0]).double()
    shift = torch.tensor([[0.0, 0.2, -0.1], [0.0, -0.15, 0.25]]).double()
    out = image_ops.rotate_and_shift(batch, degrees, shift)
    centre = np.array([4.0, 6.5])
    for index, channel in np.ndindex(3, 2):
        cos, sin = math.cos(math.radians(degrees[index])), math.sin(math.radians(degrees[index]))
        matrix = np.array([[cos, sin], [-sin, cos]])
        offset = centre - matrix @ centre - shift[:, index].numpy()[::-1] * [9, 14]
        expected = ndimage.affine_transform(batch[index, channel], matrix, offset, order=1, mode="nearest")
        np.testing.assert_allclose(out[index, channel], expected, atol=1e-10)


def test_rotation_is_in_degrees_and_translation_in_fractions_of_the_side():
    # Each pixel holds its own position, so the output shows where it was read from.
    grid = torch.stack(torch.meshgrid(torch.arange(-4.0, 5), torch.arange(-6.0, 7), indexing="ij"))
    batch = grid.double().expand(500, -1, -1, -1)
    y, x = run(batch, rotation=20)[:, :, 4, 8].T
    assert_uniform(torch.atan2(y, x).rad2deg(), -20, 20)
    y, x = run(batch, translation=0.2)[:, :, 4, 6].T
    assert_uniform(y / 9, -0.2, 0.2)
    assert_uniform(x / 13, -0.2, 0.2)


@pytest.mark.parametrize(
    ("name", "anchor", "low"),
    [
        ("brightness", lambda x: 0, 0.7),
        ("scale_noise", lambda x: 0, 1 / 1.3),
        ("contrast", lambda x: x.mean((1, 2, 3), keepdims=True), 0.7),
        ("saturation", lambda x: np.einsum("c,bchw->bhw", YIQ[0], x)[:, None], 0.7),
    ],
)
def test_colour_jitter_scales_the_distance_from_its_anchor(name, anchor, low):
    batch = images(1000, 3, 2, 2)
    fixed = anchor(batch.numpy())
    factors = ((run(batch, **{name: 0.3}).numpy() - fixed) / (batch.numpy() - fixed)).reshape(1000, -1)
    assert np.ptp(factors, axis=1).max() < 1e-8
    assert_uniform(factors[:, 0], low, 1.3)


def test_hue_turns_the_chroma_and_keeps_the_luma():
    batch = images(500, 3, 2, 2)
    (y0, i0, q0), (y1, i1, q1) = (np.einsum("kc,bchw->kbhw", YIQ, x) for x in (batch, run(batch, hue=0.2)))
    turn = (i1 + 1j * q1) / (i0 + 1j * q0)
    np.testing.assert_allclose(y1, y0, atol=1e-12)
    np.testing.assert_allclose(turn / turn[:, :1, :1], 1, atol=1e-9)
    np.testing.assert_allclose(abs(turn), 1, atol=1e-9)
    assert_uniform(np.angle(turn[:, 0, 0]) / (2 * np.pi), -0.2, 0.2)


@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 4, 4, 4), (2, 3, 3)])
def test_hue_and_saturation_leave_other_than_rgb_alone(shape):
    assert torch.equal(run(images(*shape), hue=0.5, saturation=1), images(*shape))


def test_cutout_removes_the_area_of_its_box():
    removed = 1 - run(torch.ones(4000, 7, 11, dtype=torch.float64), cutout=0.4).mean((1, 2))
    assert removed.max() == pytest.approx(0.4**2)
    # On average, side^2 / 4 of each side lies outside the image.
    assert removed.mean() == pytest.approx((0.4 - 0.4**2 / 4) ** 2, rel=0.02)


def test_holes_are_whole_pixels_and_grow_in_place():
    batch = torch.ones(64, 20, 24)
    one = run(batch, cutout_size=3)
    assert one.unique().tolist() == [0, 1] and (1 - one).sum((1, 2)).max() == 9
    assert torch.equal(run(batch, cutout_size=3, cutout_holes=0), batch)
    two, three, larger = (run(batch, cutout_size=s, cutout_holes=n) for s, n in [(3, 2), (3, 3), (4, 3)])
    assert [(1 - out).sum((1, 2)).max() for out in (two, three, larger)] == [18, 27, 48]
    assert (larger <= three).all() and (three <= two).all()


def test_noise_is_white_gaussian_and_relative_to_the_batch():
    batch = 100 + 5 * images(64, 1, 28, 28)
    noise = ((run(batch, noise=0.5) - batch) / (0.5 * batch.std())).flatten(1).numpy()
    assert noise.std() == pytest.approx(1, abs=0.03)
    assert stats.kstest(noise[0], "norm").pvalue > 1e-3
    assert abs(np.mean(noise[:, 1:] * noise[:, :-1])) < 0.04
    assert abs(np.corrcoef(noise) - np.eye(64)).max() < 0.2


@pytest.mark.parametrize("alpha", [0.2, 1.0])
def test_mixup_equals_label_mixing_in_expectation(alpha):
    inputs, labels = torch.eye(3, dtype=torch.float64), torch.eye(3, dtype=torch.float64)
    weight = 4 * torch.eye(3) + images(3, 3)

    def loss(x, target):
        return F.cross_entropy((x @ weight).square() / 4, target)

    def label_mixing_loss(level):
        share = 0.5 * level ** (1 / alpha)
        return float(loss(*((share * x[:, None] + (1 - share) * x).flatten(0, 1) for x in (inputs, labels))))

    expected, _ = integrate.quad(label_mixing_loss, 0, 1)
    mixed = run(inputs.repeat(200_000, 1)[:, None], mixup=alpha)[:, 0]
    assert loss(mixed, labels.repeat(200_000, 1)) == pytest.approx(expected, rel=0.02)
    assert loss(inputs, labels) != pytest.approx(expected, rel=0.2)


def test_gradients_reach_the_input():
    strengths = HALF | {"noise": 0, "cutout_size": 1}  # The noise's scale counts as a constant.
    assert torch.autograd.gradcheck(lambda x: run(x, **strengths), images(2, 3, 3, 4).requires_grad_())


def test_no_value_is_read_back_from_the_device():
    assert run(torch.empty(4, 3, 8, 8, device="meta"), **HALF).is_meta


def test_autocast_and_compile_change_nothing():
    batch = images(4, 3, 30, 30).float()
    expected = run(batch, **HALF)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(run(batch, **HALF), expected)
    torch.manual_seed(0)
    assert torch.equal(torch.compile(Augment(**HALF), backend="eager")(batch), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Augment("blur", hue=2), ValueError, "(?s)'blur'; choose from rotation.*hue is 2.*0 to 0.5"),
        (lambda: Augment(noise=-0.1), ValueError, "noise is -0.1"),
        (lambda: Augment(noise=math.nan), ValueError, "noise is nan"),
        (lambda: Augment(noise="0.1"), ValueError, "give a number"),
        (lambda: Augment(cutout_size=2.5), ValueError, "whole number"),
        (lambda: Augment("cutout_holes"), ValueError, "add cutout_size"),
        (lambda: Augment(["hue"]), TypeError, "one by one"),
        (lambda: Augment()([torch.ones(1, 2, 2)]), TypeError, "got a list"),
        (lambda: Augment()(torch.ones(1, 2, 2, dtype=torch.uint8)), TypeError, "Convert"),
        (lambda: Augment()(torch.ones(4, 784)), ValueError, "before the images are flattened"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
