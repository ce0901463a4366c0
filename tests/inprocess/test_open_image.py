"""open_image gives what Pillow's open and convert give, whatever is done with it."""

import copy
import io
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps

from dataserver import native, open_image
from dataserver.codecs.jpeg import HAS_SIMPLEJPEG, JpegImage
from dataserver.inprocess.files import JpegSource
from dataserver.inprocess.lazy_image import as_lazy
from dataserver_client import UsageError
from support.data import picture


def encoded(kind="JPEG", mode="RGB", size=(150, 110), **settings):
    file = io.BytesIO()
    Image.fromarray(picture(3, *size)).convert(mode).save(file, kind, **settings)
    return file.getvalue()


def pillows(content):
    return Image.open(io.BytesIO(content)).convert("RGB")


TURNED = Image.Exif()
TURNED[0x112] = 6
PHOTO = encoded(exif=TURNED, dpi=(30, 40))
FILES = [
    PHOTO,
    encoded(subsampling=0),
    encoded(progressive=True),
    encoded(mode="L"),
    encoded(mode="CMYK"),
    encoded("PNG", "RGBA"),
    encoded("PNG", "P"),
    encoded(size=(3, 400)),
]


def random_move(draw, size):
    width, height = size
    left, top = draw.randrange(width), draw.randrange(height)
    box = left, top, draw.randint(left + 1, width), draw.randint(top + 1, height)
    new_size = draw.randint(1, 90), draw.randint(1, 90)
    return draw.choice(
        [
            *[("crop", box), ("resize", new_size, draw.choice([None, 0, 1, 2, 3]))] * 3,
            *[("transpose", draw.randrange(4))] * 2,
            ("crop", (left - 7, top + 0.6, width + 2, height + 1)),
            ("rotate", draw.uniform(0, 360), draw.choice([0, 2, 3]), draw.random() < 0.5),
            ("convert", "RGB"),
        ]
    )


@pytest.mark.parametrize("number", range(len(FILES)))
@pytest.mark.parametrize("opener", [open_image, lambda content: as_lazy(pillows(content))])
def test_any_moves_give_pillows_pixels(number, opener):
    draw = random.Random(number)
    for _ in range(40):
        found, expected = opener(FILES[number]), pillows(FILES[number])
        for _ in range(draw.randrange(5)):
            name, *arguments = random_move(draw, expected.size)
            found, expected = (getattr(x, name)(*arguments) for x in (found, expected))
        assert np.array_equal(found, expected)
        assert found == expected


def drawn_on(image):
    earlier = image.crop((0, 0, 9, 9))
    ImageDraw.Draw(image).rectangle((2, 2, 30, 30), "red")
    return earlier, image.crop((1, 1, 8, 8)), image


def edited(image):
    earlier = image.copy()
    image.info["mine"] = 1
    later = image.resize((5, 5))
    image.info["mine"] = 2
    image.thumbnail((20, 20))
    return earlier, later, image


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def closed(image):
    image.close()
    with pytest.raises(ValueError, match="closed image"):
        image.crop((0, 0, 2, 2))
    return image.size


@pytest.mark.parametrize(
    "use",
    [
        *(drawn_on, edited, saved, closed, ImageOps.exif_transpose, copy.copy, copy.deepcopy),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: (x.mode, x.format, x.width, x.getbands(), x.info, dict(x.getexif())),
        lambda x: (x.getpixel((4, 5)), x.histogram(), x.split(), x.convert("L")),
        lambda x: (x.im.size, x.filter(ImageFilter.SHARPEN)),
        lambda x: Image.blend(pillows(FILES[1]), x, 0.3),
        lambda x: (pillows(PHOTO) == x, isinstance(x, Image.Image)),
        lambda x: {Image.Image: "found"}.get(type(x)),
    ],
)
def test_other_code_finds_a_pil_image(use):
    assert use(open_image(PHOTO)) == use(pillows(PHOTO))


def test_it_takes_paths_files_and_buffers(tmp_path):
    (path := tmp_path / "photo").write_bytes(PHOTO)
    reused = bytearray(PHOTO)
    given = [path, str(path), io.BytesIO(PHOTO), memoryview(reused), np.frombuffer(reused, "u1")]
    images = list(map(open_image, given))
    reused[:] = bytes(len(reused))
    path.unlink()
    assert images == [pillows(PHOTO)] * len(given)
    with pytest.raises(FileNotFoundError):
        open_image(path)
    for wrong in (3, None, picture(0, 4, 4), pillows(PHOTO)):
        with pytest.raises(UsageError, match="takes a path"):
            open_image(wrong)


@pytest.mark.parametrize("recent_share", [0.0, 1.0])
def test_a_damaged_file_gives_pillows_error_at_once_or_its_pixels(recent_share, monkeypatch):
    draw, outcomes = random.Random(0), set()
    for _ in range(150):
        monkeypatch.setattr(JpegSource, "_recent_share", recent_share)
        content, at = bytearray(FILES[1]), draw.randrange(200, len(FILES[1]))
        content[at : draw.choice([at + 1, at + 9, None])] = [draw.choice([0, 255, 77])]
        try:
            expected = pillows(content)
        except OSError as error:
            outcomes.add("error")
            with pytest.raises(type(error)):
                open_image(content)
        else:
            outcomes.add("pixels")
            assert open_image(content).crop((9, 9, 40, 40)) == expected.crop((9, 9, 40, 40))
    assert len(outcomes) == 2


def test_pillows_settings_hold(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert open_image(PHOTO[:-900]) == pillows(PHOTO[:-900])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError):
        open_image(PHOTO)


@pytest.mark.skipif(native.MODE == "python" or not HAS_SIMPLEJPEG, reason="it decodes all")
def test_only_a_small_crop_is_decoded(monkeypatch):
    decode, shapes = JpegImage.decode, []

    def spy(image, content):
        shapes.append((pixels := decode(image, content)).shape)
        return pixels

    monkeypatch.setattr(JpegImage, "decode", spy)
    monkeypatch.setattr(JpegSource, "_recent_share", 0.0)
    open_image(encoded(size=(400, 300))).crop((100, 100, 150, 140)).resize((20, 20)).load()
    assert len(shapes) == 1 and max(shapes[0]) <= 96


def test_importing_is_light_and_leaves_pillow_alone():
    script = (
        "import sys, dataserver; assert 'numpy' not in sys.modules\n"
        "from PIL import Image; most = Image.MAX_IMAGE_PIXELS\n"
        "from dataserver import accelerate, open_image\n"
        "assert accelerate(lambda x: x.size)(open_image(sys.stdin.buffer)) == (150, 110)\n"
        "assert Image.MAX_IMAGE_PIXELS == most and not {'torch', 'zmq'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], input=PHOTO, check=True, timeout=60)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.crop(x.getbbox()),
        lambda x: x.resize((x.getpixel((0, 0))[0] + 1, 9)),
        lambda x: x.transform(x.size, Image.AFFINE, (1, 0.2, 0, 0, 1, 0), fillcolor=x.load()[0, 0]),
        lambda x: setattr(x, "source", "a camera") or x.resize((9, 9)),
    ],
)
def test_an_argument_may_load_the_image_and_attributes_are_the_users(use):
    assert use(open_image(PHOTO)) == use(pillows(PHOTO))


def test_threads_may_share_an_image():
    expected = pillows(PHOTO).resize((600, 400)).tobytes()
    uses = [np.asarray, lambda x: x.load() and x, lambda x: x.copy(), lambda x: x.split() and x]
    with ThreadPoolExecutor(len(uses)) as pool:
        for _ in range(20):
            image = open_image(PHOTO).resize((600, 400))
            results = [pool.submit(use, image) for use in uses]
            assert all(each.result(30).tobytes() == expected for each in results)
