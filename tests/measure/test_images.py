"""Reading images, and making each new."""

import base64
import io

import pytest
from PIL import Image

from pytest_llmperf import InputError
from pytest_llmperf.measure import images, pictures

BLUE = Image.new("RGB", (96, 64), "blue")


def saved(image, kind, **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def sent(part, root, seed="a"):
    (found,) = images.for_a_server(images.within([{"role": "user", "content": [part]}], root), seed)[0]["content"]
    return found["image_url"]


def opened(address):
    return Image.open(io.BytesIO(base64.b64decode(address["url"].partition(",")[2])))


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("RGB", "BMP")]
)
def test_each_seed_gives_other_pixels_of_the_same_picture(tmp_path, mode, kind):
    (tmp_path / "a picture").write_bytes(saved(BLUE.convert(mode), kind))
    first, again, other = (opened(sent({"type": "image", "path": "a picture"}, tmp_path, seed)) for seed in "aab")
    assert first.tobytes() == again.tobytes()
    assert first.resize((12, 8)).tobytes() != other.resize((12, 8)).tobytes()
    assert (first.size, first.format) == ((96, 64), "JPEG" if kind == "JPEG" else "PNG")
    assert first.getpixel((90, 60)) == pytest.approx((0, 0, 255), abs=4)


def test_every_way_to_give_an_image_in_a_message(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(saved(BLUE, "PNG"))
    text = base64.b64encode(path.read_bytes()).decode()
    parts = [
        {"type": "image", key: value} for key, value in [("image", BLUE), ("url", path.as_uri()), ("base64", text)]
    ]
    parts.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}", "detail": "low"}})
    addresses = [sent(part, tmp_path) for part in parts]
    assert len({each["url"] for each in addresses}) == 1
    assert addresses[-1]["detail"] == "low"


def test_a_photograph_is_turned_as_its_camera_says(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "a.jpg").write_bytes(saved(BLUE, "JPEG", exif=exif))
    assert pictures.read("a.jpg", tmp_path)[0].pixels("a").size == (64, 96)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (["none.png"], "none.png: cannot be read"),
        (["cut.png"], "cut.png is damaged"),
        (["text.png"], "text.png is damaged, or not an image"),
        (["huge.png"], "huge.png is past the limit of 64,000,000 pixels"),
        ([(9000, 9000)], "past the limit"),
        ([(70_000, 1)], "65,000 a side"),
        ([(0, 5)], "width"),
        ([(8, 8)] * 65, "1 to 64"),
        ([], "1 to 64"),
        ([b"raw"], "not bytes"),
        (["https://example.invalid/a.png"], "Download the image, and give its path"),
    ],
)
def test_bad_images_are_named(tmp_path, given, error):
    (tmp_path / "cut.png").write_bytes(saved(Image.effect_noise((64, 64), 50), "PNG")[:999])
    (tmp_path / "text.png").write_text("version https://git-lfs.example.invalid")
    if given == ["huge.png"]:
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=error):
        pictures.read(given, tmp_path)
