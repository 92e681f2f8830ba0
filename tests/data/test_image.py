import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from timm_hdarts import InputError, load_image
from timm_hdarts.data.cache import compute_fingerprints, preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.splits import DatasetSplits

GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def load_subset(root):
    return DatasetSplits(root).load_evaluation()[0]


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def scale_to_depth(pixels, bit_depth):
    return (pixels * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)


def write_16_bit_rgb_png(path, samples):
    """Pillow cannot write one."""
    header = struct.pack(">2I5B", samples.shape[1], samples.shape[0], 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    )


def test_all_modes_and_formats_give_the_same_pixels(tmp_path):
    image, directory = Image.fromarray(GRAY), tmp_path / "ünïcode 猫"
    directory.mkdir()
    modes = {"a.png": "L", "b.PNG": "RGB", "c.gif": "P", "d.png": "RGBA", "e.png": "LA", "f.TIF": "CMYK"}
    for name, mode in modes.items():
        image.convert(mode).save(directory / name)
    Image.fromarray(scale_to_depth(GRAY, 16)).save(directory / "16 bits é.png")
    Image.fromarray(np.dstack([np.zeros((16, 16, 3), np.uint8), 255 - GRAY])).save(directory / "transparent.png")
    image.rotate(90).save(directory / "rotated.png", exif=create_exif(6))
    pixels = preprocess_dataset(load_subset(tmp_path), DataConfig((3, 16, 16)), True).pixels
    assert len(pixels) == 9 and (pixels == GRAY[..., None]).all()
    assert all((np.asarray(load_image(path)) == GRAY[..., None]).all() for path in directory.iterdir())


def test_avif_is_decoded(tmp_path):
    Image.fromarray(GRAY).save(tmp_path / "a.avif", quality=100)
    np.testing.assert_allclose(np.asarray(load_image(tmp_path / "a.avif"), float)[..., 0], GRAY, atol=2)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation, suffix, tmp_path):
    Image.fromarray(GRAY[:9]).convert("RGB").save(path := tmp_path / f"a.{suffix}", exif=create_exif(orientation))
    with Image.open(path) as image:
        assert np.array_equal(load_image(path), ImageOps.exif_transpose(image))


# The second has a valid orientation beside a resolution of the wrong type, which Pillow cannot write back.
@pytest.mark.parametrize(
    ("block", "rotations"),
    [
        (b"garbage!", 0),
        (b"II*\0" + struct.pack("<IH" + "HHI4s" * 2 + "I", 8, 2, 0x112, 3, 1, b"\3", 0x11A, 2, 4, b"abc", 0), 2),
    ],
)
def test_malformed_exif_is_tolerated(block, rotations, tmp_path):
    Image.fromarray(GRAY).save(tmp_path / "a.png", exif=b"Exif\0\0" + block)
    assert (np.asarray(load_image(tmp_path / "a.png"))[..., 0] == np.rot90(GRAY, rotations)).all()


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_files_keep_all_gray_levels(bit_depth, tmp_path):
    for name in ("gray.png", "gray.tif"):
        Image.fromarray(scale_to_depth(GRAY, bit_depth)).save(tmp_path / name)
        assert (np.asarray(load_image(tmp_path / name)) == GRAY[..., None]).all()
    color = np.dstack([GRAY, GRAY.T, 255 - GRAY])
    write_16_bit_rgb_png(tmp_path / "color.png", scale_to_depth(color, bit_depth))
    assert (np.asarray(load_image(tmp_path / "color.png")) == color).all()


def test_images_of_a_dataset_share_one_bit_depth(tmp_path):
    (tmp_path / "a").mkdir()
    for index, pixels in enumerate((GRAY // 8, GRAY)):
        Image.fromarray(scale_to_depth(pixels, 12)).save(tmp_path / f"a/{index}.png")
    dataset = preprocess_dataset(load_subset(tmp_path), DataConfig((1, 16, 16)), True)
    assert dataset.config.bit_depth == 12 and (dataset.pixels[..., 0] == [GRAY // 8, GRAY]).all()


def test_evaluation_scales_each_image_by_its_own_bit_depth(tmp_path):
    (tmp_path / "a").mkdir()
    for bit_depth in (10, 12):
        Image.fromarray(scale_to_depth(GRAY, bit_depth)).save(tmp_path / f"a/{bit_depth}.png")
    config = DataConfig((1, 16, 16), bit_depth=10)
    dataset = preprocess_dataset(load_subset(tmp_path), config, True, shares_bit_depth=False)
    assert dataset.config == config and (dataset.pixels[..., 0] == GRAY).all()


def test_signed_samples_are_refused(tmp_path):
    Image.fromarray(GRAY.astype(np.int32) - 100).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: its samples range from -100 to 155"):
        load_image(tmp_path / "a.tif")


def test_fingerprint_ignores_format_and_metadata(tmp_path):
    (tmp_path / "a").mkdir()
    image, other = Image.fromarray(GRAY), Image.fromarray(GRAY.T.copy())
    image.save(tmp_path / "a/0.png")
    image.convert("RGB").save(tmp_path / "a/1.bmp")
    image.save(tmp_path / "a/2.jpg")
    image.save(tmp_path / "a/3.jpg", exif=create_exif(1), comment="edited")
    other.save(tmp_path / "a/4.png")
    other.save(tmp_path / "a/5.jpg")
    fingerprints = compute_fingerprints(load_subset(tmp_path)).tolist()
    assert list(map(fingerprints.index, fingerprints)) == [0, 0, 2, 2, 4, 5]
