"""Decoding of image files in common formats, modes and directory layouts."""

import numpy as np
import pytest
from PIL import Image

import redcube
from redcube import RedcubeError
from redcube.data.images import read_image
from redcube.data.unlabeled import UnlabeledImages

SIZE = (48, 32)
GRAY = np.repeat([np.repeat([20, 120, 240], 16)], 32, axis=0).astype(np.uint8)
GRAY[:16, :16] = 70  # so that the image is not invariant to any rotation or flip
IMAGE = Image.fromarray(GRAY)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(path, exif=exif, quality=100)


SAVE_FUNCTIONS = {
    "rgba.png": IMAGE.convert("RGBA").save,
    "gray.png": IMAGE.save,
    "gray-alpha.png": IMAGE.convert("LA").save,
    "palette.gif": IMAGE.quantize(4).save,
    "sixteen.png": Image.fromarray(GRAY.astype(np.uint16) * 257).save,
    "sixteen.tiff": Image.fromarray(GRAY.astype(np.uint16) * 257).save,
    "float.tiff": Image.fromarray(GRAY.astype(np.float32) / 255).save,
    "print.jpg": IMAGE.convert("CMYK").save,
    "rotated.jpg": save_with_exif_rotation,
    "LARGE.JPEG": IMAGE.resize((480, 320), Image.Resampling.NEAREST).save,
    "a b/é/nested.v2.PNG": IMAGE.save,
}


@pytest.fixture
def image_directory(tmp_path):
    for name, save in SAVE_FUNCTIONS.items():
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        save(path)
    for ignored_name in (
        "Thumbs.db",
        "notes.txt",
        "._gray.png",
        ".cache/x.png",
        "__MACOSX/._a.png",
    ):
        (path := tmp_path / "images" / ignored_name).parent.mkdir(exist_ok=True)
        path.write_text("no image")
    return tmp_path / "images"


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_every_format_decodes_to_the_same_pixels(image_directory, name):
    np.testing.assert_allclose(
        read_image(image_directory / name, SIZE), np.dstack([GRAY] * 3), atol=3
    )


def test_pool_and_import_read_all_images_and_skip_other_files(image_directory, tmp_path):
    pool = UnlabeledImages.open(image_directory, SIZE).images
    rows = (f"images/{name},What is it?,bars" for name in sorted(SAVE_FUNCTIONS))
    (tmp_path / "t.csv").write_text("\n".join(["image,question,answer", *rows]), encoding="utf-8")
    data = redcube.import_data(tmp_path / "t.csv", out=tmp_path / "data", size=SIZE).data
    for images in (pool, redcube.Dataset(data)["train"].images):
        assert len(images) == len(SAVE_FUNCTIONS)
        assert np.abs(images.astype(int) - GRAY[..., None]).max() <= 3


@pytest.mark.parametrize("name", ["rgba.png", "print.jpg", "palette.gif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.2, 0.6])
def test_a_truncated_image_is_named(image_directory, name, kept_fraction):
    content = (image_directory / name).read_bytes()
    (image_directory / name).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(RedcubeError, match=name):
        UnlabeledImages.open(image_directory, SIZE)


def test_an_empty_directory_is_named(tmp_path):
    with pytest.raises(RedcubeError, match=f"{tmp_path.name} holds no images"):
        UnlabeledImages.open(tmp_path, SIZE)


def test_an_image_above_the_pixel_limit_is_rejected(tmp_path, monkeypatch):
    IMAGE.save(tmp_path / "huge.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(RedcubeError, match=r"huge\.png.*limit"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(("levels", "background"), [([0], 255), ([255], 0), ([0, 255], 128)])
def test_transparent_image_stays_visible(tmp_path, levels, background):
    pixels = np.zeros((4, 4, 4), np.uint8)
    for row, level in enumerate(levels):
        pixels[row] = (level, level, level, 255)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    column = read_image(tmp_path / "a.png")[:, 0, 0].tolist()
    assert column == levels + [background] * (4 - len(levels))


def test_pool_follows_links_and_reads_other_pillow_formats(tmp_path):
    pool = tmp_path / "pool"
    other = tmp_path / "other"
    pool.mkdir()
    other.mkdir()
    IMAGE.save(other / "a.tga")
    Image.fromarray(GRAY.astype(np.uint16) * 257).save(other / "b.pgm")
    for link, target in (("link", other), ("alias", other), ("cycle", pool)):
        (pool / link).symlink_to(target)
    np.testing.assert_array_equal(UnlabeledImages.open(pool, SIZE).images[..., 0], [GRAY, GRAY])
