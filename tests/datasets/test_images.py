"""Pictures of any depth, palette or transparency, from files and at predict time."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import datasets

RAMP = np.arange(256).reshape(16, 16)
BYTES = RAMP.astype(np.uint8)
TWELVE_BITS = np.rint(RAMP * 4095 / 255).astype(np.uint16)


def save(root, **pictures):
    """A class for each picture. A name ends in its format, as in `a_png`."""
    for name, picture in pictures.items():
        path = root / name / f"1.{name.rpartition('_')[2]}"
        path.parent.mkdir(parents=True)
        if isinstance(picture, bytes):
            path.write_bytes(picture)
        else:
            (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path)
    return root


def seen(source, split="train"):
    return np.asarray(source.preprocess(getattr(source, split))["x"])


def grey_palette():
    image = Image.fromarray(255 - BYTES).convert("P")
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    return image


SAME_AS_BYTES = {
    "ten_png": np.rint(RAMP * 1023 / 255).astype(np.uint16),
    "twelve_png": TWELVE_BITS,
    "twelve_tif": TWELVE_BITS.astype(">u2"),
    "twelve_pgm": b"P5 16 16 4095\n" + TWELVE_BITS.astype(">u2").tobytes(),
    "sixteen_png": (257 * RAMP).astype(np.uint16),
    "negative_tif": bytes(imagecodecs.tiff_encode((65535 - 257 * RAMP).astype(np.uint16), photometric="miniswhite")),
    "wide_tif": TWELVE_BITS.astype(np.int32),
    "signed_tif": (12 * RAMP - 1000).astype(np.int32),
    "unit_tif": (RAMP / 255).astype(np.float32),
    "faint_tif": (1e-7 * RAMP).astype(np.float32),
    "palette_png": grey_palette(),
    "opaque_png": np.dstack([BYTES, np.full_like(BYTES, 255)]),
    "ink_png": np.dstack([0 * BYTES, 255 - BYTES]),
    "chalk_png": np.dstack([np.full_like(BYTES, 255), BYTES]),
}


@pytest.mark.parametrize("name", SAME_AS_BYTES)
@pytest.mark.parametrize("mixed", [False, True])
def test_a_picture_is_seen_alike_however_it_is_saved(tmp_path, name, mixed):
    other = {"b_png": BYTES} if mixed else {f"b{name}": SAME_AS_BYTES[name]}
    source = datasets.from_path(save(tmp_path, **{name: SAME_AS_BYTES[name]}, **other))
    np.testing.assert_allclose(seen(source), np.broadcast_to(RAMP[..., None] / 255, (2, 16, 16, 1)), atol=1e-3)
    np.testing.assert_array_equal(source.encoding.transform(sorted(tmp_path.glob("*/*"))), source.train["x"])


def test_every_level_of_sixteen_bits_is_kept(tmp_path):
    levels = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    assert len(np.unique(seen(datasets.from_path(save(tmp_path, a_png=levels, b_png=levels))))) == 2**16


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("png", imagecodecs.png_encode),
        ("png", lambda x: imagecodecs.png_encode(np.dstack([x, np.full_like(x[..., 0], 65535)]))),
        ("tif", lambda x: imagecodecs.tiff_encode(x.transpose(2, 0, 1).copy(), photometric="rgb", planarconfig=2)),
        ("tif", lambda x: imagecodecs.tiff_encode(x, photometric="rgb")),
    ],
)
def test_deep_colours_are_kept(tmp_path, suffix, write):
    colours = np.dstack([TWELVE_BITS, TWELVE_BITS.T, TWELVE_BITS[::-1]])[:, :10].copy()
    source = datasets.from_path(save(tmp_path, **{f"{name}_{suffix}": bytes(write(colours)) for name in "ab"}))
    np.testing.assert_allclose(seen(source)[0], colours / 4095, atol=1e-6)


def test_resizing_adds_no_bit(tmp_path):
    edge = np.where(RAMP % 16 < 8, 0, 4095).astype(np.uint16)
    x = seen(datasets.from_path(save(tmp_path, a_png=edge, b_png=edge), shape=(24, 20, 3)))
    assert x.shape == (2, 24, 20, 3)
    np.testing.assert_allclose([x.min(), x.max()], [0, 1], atol=1e-6)


def test_the_test_set_has_no_say_in_the_scale(tmp_path):
    hot = np.where(RAMP == 0, 60_000, TWELVE_BITS).astype(np.uint16)
    save(tmp_path / "train", a_png=TWELVE_BITS, b_png=TWELVE_BITS)
    source = datasets.from_path(save(tmp_path / "test", a_png=hot).parent)
    np.testing.assert_allclose([seen(source).max(), seen(source, "test")[0, -1, -1, 0]], 1, rtol=1e-6)


def test_a_scale_that_is_fitted_must_be_declared_under_privacy(tmp_path):
    save(tmp_path, a_png=TWELVE_BITS, b_png=TWELVE_BITS)
    classes = {"label": ["a_png", "b_png"]}
    assert datasets.from_path(tmp_path, categories=classes).undeclared.ranges == ["x"]
    assert datasets.from_path(tmp_path, categories=classes, ranges={"x": (0, 4095)}).is_declared
    with pytest.raises(fj.UsageError, match="one depth"):
        datasets.from_path(save(tmp_path, c_png=BYTES), categories=classes, ranges={"x": (0, 4095)})


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (RAMP.astype(np.float32), "share no scale"),
        (np.where(RAMP, RAMP, np.nan).astype(np.float32), "not finite"),
        (bytes(imagecodecs.tiff_encode(np.stack([BYTES] * 2), photometric="minisblack")), "several frames"),
        (b"P6 16 16 65535\n" + bytes(6 * 256), "only from PNG and TIFF"),
    ],
    ids=["floats", "nan", "stack", "ppm"],
)
def test_pictures_that_would_lose_values_are_refused(tmp_path, picture, message):
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_path(save(tmp_path, a_png=TWELVE_BITS, b_tif=picture))


def test_a_stored_run_reads_new_pictures_as_it_read_its_own(tmp_path):
    for label, pixels in {"down": TWELVE_BITS, "up": TWELVE_BITS[::-1]}.items():
        (tmp_path / "scans" / label).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(pixels).save(tmp_path / "scans" / label / f"{index}.png")
    settings = [f"data.path={tmp_path / 'scans'}", "model.name=linear", "partition.name=iid", "partition.clients=2"]
    run = fj.load(fj.run(*settings, "rounds=3", "execution.devices=1", out=tmp_path / "run").path)
    file = tmp_path / "scans/down/0.png"
    for rows in (file, [Image.fromarray(BYTES)], TWELVE_BITS[None], BYTES[None], [BYTES, TWELVE_BITS]):
        np.testing.assert_allclose(np.asarray(run.inputs(rows))[..., 0] - RAMP / 255, 0, atol=1e-3)
    assert run.predict([file, tmp_path / "scans/up/0.png"]).tolist() == ["down", "up"]
    with pytest.raises(fj.UsageError, match="from 0 to 4095"):
        run.predict(16 * TWELVE_BITS[None])


def test_a_model_of_8_bits_refuses_a_deeper_file(tmp_path):
    source = datasets.from_path(save(tmp_path / "old", a_png=BYTES, b_png=BYTES))
    with pytest.raises(fj.UsageError, match="trained on 8"):
        source.encoding.transform([save(tmp_path, c_png=RAMP.astype(np.uint16)) / "c_png/1.png"])


def hugging_face_set(inputs, feature):
    import datasets as hugging_face

    features = hugging_face.Features({"input": feature(hugging_face), "label": hugging_face.Value("int64")})
    return hugging_face.Dataset.from_dict({"input": inputs, "label": [0, 1]}, features)


@pytest.mark.parametrize(
    ("picture", "feature"),
    [
        (Image.fromarray(TWELVE_BITS), lambda library: library.Image()),
        (Image.fromarray(BYTES), lambda library: library.Image(decode=False)),
        (Image.fromarray(BYTES).convert("RGB"), lambda library: library.Image(mode="L")),
        (BYTES, lambda library: library.Array2D((16, 16), "uint8")),
    ],
)
def test_hugging_face_pictures(picture, feature):
    source = datasets.from_huggingface(hugging_face_set([picture] * 2, feature).with_format("numpy"))
    np.testing.assert_allclose(seen(source)[1], RAMP[..., None] / 255, atol=1e-3)


def test_hugging_face_splits_share_their_channels_and_a_gap_is_named():
    grey, colour, gap = (
        hugging_face_set([Image.fromarray(BYTES), second], lambda library: library.Image())
        for second in (Image.fromarray(BYTES), Image.new("RGB", (16, 16), "red"), None)
    )
    assert datasets.from_huggingface({"train": colour, "valid": grey}).test["x"].shape == (2, 16, 16, 3)
    with pytest.raises(fj.UsageError, match="empty in row 1"):
        datasets.from_huggingface(gap)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [RAMP.astype(">f8"), np.asfortranarray(RAMP), RAMP.astype("f2"), RAMP % 3 == 0])
def test_arrays_are_read_as_numpy_wrote_them(tmp_path, write, x):
    write(tmp_path / "a.npz", X=0 * x, x=x, y=np.arange(16) % 2)
    np.testing.assert_array_equal(datasets.from_path(tmp_path / "a.npz", scale_arrays=False).train["x"], x)
