"""Lets matplotlib draw Chinese, Japanese and Korean, whichever font a style or a cell has chosen."""

from __future__ import annotations

import dataclasses
from typing import Any

_CJK_FONT = "WenQuanYi Micro Hei"
_USUAL_NAMES = (
    "SimHei,SimSun,Microsoft YaHei,Microsoft JhengHei,PingFang SC,Heiti TC,Arial Unicode MS,"
    "Noto Sans CJK SC,Noto Sans CJK TC,Noto Sans CJK JP,Noto Sans CJK KR,MS Gothic,Meiryo,Yu Gothic,"
    "IPAexGothic,Hiragino Sans,Malgun Gothic,NanumGothic,AppleGothic,WenQuanYi Zen Hei"
)


def add_cjk_fallback(font_manager: Any) -> None:
    """Makes the template's CJK font the last resort, and a stand-in for those that code asks for by name."""
    manager = font_manager.fontManager
    fonts = {font.name: font for font in manager.ttflist}
    cjk = fonts[_CJK_FONT]
    manager.ttflist += [
        dataclasses.replace(cjk, name=name) for name in _USUAL_NAMES.split(",") if name not in fonts
    ]
    find = font_manager.FontManager._find_fonts_by_props

    def find_with_fallback(*arguments: Any, **options: Any) -> list[str]:
        found: list[str] = find(*arguments, **options)
        if options.get("fontext", "ttf") != "ttf":
            return found
        return list(dict.fromkeys([*found, manager.findfont("DejaVu Sans"), manager.findfont(_CJK_FONT)]))

    font_manager.FontManager._find_fonts_by_props = find_with_fallback
