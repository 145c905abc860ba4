"""Reads a recording's language, which clients give as a code, as a locale or by its English name."""

import re

from baton_shared.errors import RequestError

CODE_OR_LOCALE = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]+)*")
# The languages that Whisper knows, under the names that its own tools take.
NAMES_AND_CODES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba basque:eu
    belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue castilian:es catalan:ca
    chinese:zh croatian:hr czech:cs danish:da dutch:nl english:en estonian:et faroese:fo finnish:fi flemish:nl
    french:fr galician:gl georgian:ka german:de greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha
    hawaiian:haw hebrew:he hindi:hi hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw
    kannada:kn kazakh:kk khmer:km korean:ko lao:lo latin:la latvian:lv letzeburgesch:lb lingala:ln lithuanian:lt
    luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi marathi:mr
    moldavian:ro moldovan:ro mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc panjabi:pa pashto:ps
    persian:fa polish:pl portuguese:pt punjabi:pa pushto:ps romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn
    sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su swahili:sw swedish:sv
    tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr turkmen:tk ukrainian:uk urdu:ur
    uzbek:uz valencian:ca vietnamese:vi welsh:cy yiddish:yi yoruba:yo
"""
CODES_BY_NAME = dict(entry.split(":") for entry in NAMES_AND_CODES.split())


def language_code(given: str | None) -> str | None:
    """None has the language detected."""
    language = (given or "auto").strip().lower().replace(" ", "_")
    if language == "auto":
        return None
    if language in CODES_BY_NAME:
        return CODES_BY_NAME[language]
    if match := CODE_OR_LOCALE.fullmatch(language):
        return match[1]
    raise RequestError(
        "language must be an ISO 639-1 code, such as en, or an English name. Leave it out to have it detected.",
        param="language",
    )
