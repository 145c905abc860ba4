"""Media in tool results never gets a conversation refused."""

from baton_preprocess.media.tool_results import fit_tool_media
from baton_shared.messages.preprocess import Chat, MediaPart, Turn, unreadable


def test_the_latest_pictures_that_fit_are_kept_and_a_users_own_is_never_replaced():
    own, first, second, third = (MediaPart("image", url, "") for url in "abcd")
    sound = MediaPart("audio", "e", "")
    chat = Chat([Turn("user", [own]), Turn("tool", [first]), Turn("tool", [second, sound]), Turn("tool", [third])])
    no_image, no_sound = unreadable("an image"), unreadable("a recording")
    for limits, parts in (
        ({"image": 3}, [own, no_image, second, no_sound, third]),
        ({}, [own, no_image, no_image, no_sound, no_image]),
    ):
        assert [part for turn in fit_tool_media(chat, limits).turns for part in turn.parts] == parts
