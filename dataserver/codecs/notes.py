"""What decoding has left out of some file. The loader logs each note once, as a warning."""

CUT_TO_8_BITS = (
    "some images have 16-bit samples, or others of more than 8 bits, and only their highest 8 "
    'bits are served. Set depth="stored" to keep them all'
)
DROPPED_BANDS = (
    "some TIFF images have more bands than grey or RGB needs, and those are left out. Set "
    'depth="stored" to keep them'
)
DROPPED_PAGES = (
    'some TIFF files have several pages, and only the first is served. Set depth="stored" to get '
    "an image's pages as its bands, or save each page as a file"
)
UNLIKE_PAGES = (
    "some TIFF files have pages that cannot be bands of their first page, and those are left "
    "out. Save each page as a file to serve it"
)
BANDS_LAST = (
    "some TIFF files hold an array that tifffile wrote as many pages, without naming its axes. "
    "By its shape, it is served as (height, width, bands). To settle that, save them with "
    'planarconfig="contig", or with metadata={"axes": "ZYX"} if they are stacks'
)
BANDS_FIRST = (
    "some TIFF files hold an array that tifffile wrote as many pages, without naming its axes. "
    "It is served as (bands, height, width), though its last axis is the shortest. To settle "
    'that, save them with metadata={"axes": "ZYX"}, or with planarconfig="contig" if the bands '
    "are last"
)
VIDEO_CUT_TO_8_BITS = (
    "some videos have samples of more than 8 bits, and are served as 8-bit RGB. To keep all the "
    "bits, store their frames as arrays"
)
VIDEO_NOT_UPRIGHT = (
    "some videos say that a player should rotate or mirror them, and their frames are served as "
    'they are stored. Set exif_orientation=True to turn them upright, or "ignore" to keep them so'
)

# A worker runs one task at a time. It empties this before each, and reports it afterwards.
pending: set[str] = set()
