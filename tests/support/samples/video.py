"""What the page on video names."""

from support.videos import video_bytes


def write(folder):
    for number, name in enumerate(("diving/a", "diving/b", "rowing/a", "rowing/b")):
        path = folder / "kinetics" / f"{name}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(video_bytes(count=24, seed=number))
