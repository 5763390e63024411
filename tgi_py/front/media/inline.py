"""TGI's way to put an image in a plain prompt: `![](URL)`."""

from tgi_py.front.media.source import ImageSource

_OPENING = "![]("


def split_inline_images(
    prompt: str, field: str, max_images: int
) -> tuple[list[str], list[ImageSource]]:
    """The texts around the images, and the first `max_images` images. There is one text more."""
    texts: list[str] = []
    images: list[ImageSource] = []
    done = 0
    # A regular expression would take quadratic time on many openings that never close.
    while (start := prompt.find(_OPENING, done)) >= 0 and (end := prompt.find(")", start)) >= 0:
        texts.append(prompt[done:start])
        images.append(ImageSource(prompt[start + len(_OPENING) : end], field, len(images) + 1))
        done = end + 1
        if len(images) == max_images:
            break
    return [*texts, prompt[done:]], images
