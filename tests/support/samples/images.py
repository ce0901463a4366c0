"""The data of the page on images."""

from support.deep_images import samples, tiff, write_files


def write(folder):
    tiles = [tiff(samples(bands=4, seed=n, size=(72, 72))) for n in range(3)]
    write_files(folder / "tiles" / "forest", tiles)
