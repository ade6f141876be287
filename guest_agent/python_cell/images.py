"""Scales images to a budget, inside the sandbox: the host never decodes one.

As a script, `images.py PATH MAX_BYTES` prints the scaled file in base64.
"""

from __future__ import annotations

import base64
import io
import sys

# Models scale larger images down to this anyway.
_MAX_SIDE = 1568


def fit(mime_type: str, data: bytes, max_bytes: int) -> tuple[str, bytes]:
    """Gives the image unchanged if it fits already, or if it cannot be scaled."""
    try:
        from PIL import Image

        image = Image.open(io.BytesIO(data))
        if len(data) <= max_bytes and max(image.size) <= _MAX_SIDE:
            return mime_type, data
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        flat = Image.new("RGB", image.size, "white")
        transparent = image.convert("RGBA")
        flat.paste(transparent, mask=transparent)
        while True:
            for kind in ("png", "jpeg"):
                encoded = io.BytesIO()
                flat.save(encoded, kind)
                if encoded.tell() <= max_bytes:
                    return f"image/{kind}", encoded.getvalue()
            flat = flat.resize((flat.width * 2 // 3, flat.height * 2 // 3))
    except Exception:
        return mime_type, data


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file:
        print(base64.b64encode(fit("", file.read(), int(sys.argv[2]))[1]).decode())
