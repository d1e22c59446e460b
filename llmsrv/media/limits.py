"""The limits on images, which are checked before any is decoded, and the error for an image that cannot be read."""

from llmsrv.system.errors import RequestError

MOST_FILE_BYTES = 48 << 20
MOST_PIXELS = 1 << 26
MOST_WEBP_PIXELS = 1 << 25  # its decoder holds four copies
MOST_SIDE = 65535
LARGE_PIXELS = 1 << 24  # larger images are decoded one at a time, and shrunk on the way

# These three are for all the images of one request.
MOST_IMAGES = 512
MOST_TOTAL_BYTES = 96 << 20
MOST_TOTAL_PIXELS = 1 << 30


class ImageError(RequestError):
    """One image cannot be read. The message is to follow the image's name, as "is empty; send its bytes" does.

    It may be logged, so it quotes nothing of the request.
    """


def check_file_bytes(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise ImageError(f"is over {MOST_FILE_BYTES >> 20} MiB; send a smaller image")


def check_total(total: int, most: int, unit: str) -> None:
    if total > most:
        raise RequestError(f"the request has over {most:,} {unit}; leave out some images, or send smaller ones")
