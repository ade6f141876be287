"""A package for pip to install."""

import io
import zipfile

WHEEL = "tinydemo-1.0-py3-none-any.whl"


def tiny_wheel():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr("tinydemo/__init__.py", "answer = 42\n")
        wheel.writestr(
            "tinydemo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tinydemo\nVersion: 1.0\n"
        )
        wheel.writestr(
            "tinydemo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tinydemo-1.0.dist-info/RECORD", "")
    return archive.getvalue()
