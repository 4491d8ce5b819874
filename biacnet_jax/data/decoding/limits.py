"""The limits on an image's size and frame count."""

MAX_PIXEL_COUNT = 150_000_000
TOO_LARGE_MESSAGE = (
    f"it has more than {MAX_PIXEL_COUNT // 10**6} megapixels; downscale it, or split it into tiles"
)


def check_image_limits(pixel_count: int, frame_count: int) -> None:
    """Raises `ValueError` beyond a limit. Call it with the header's values, before decoding."""
    if pixel_count > MAX_PIXEL_COUNT:
        raise ValueError(TOO_LARGE_MESSAGE)
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} frames; save each frame as a separate file")
