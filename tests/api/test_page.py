"""How the web page's files are served. What the page does is tested in tests/web."""

import re

from baton_api.dialects.page import FILES
from baton_shared.settings.access import AccessSettings
from tests.api.stand_ins import stand_in_api


async def test_the_page_needs_no_key_and_is_also_a_health_check():
    async with stand_in_api(access=AccessSettings(api_key=("key",))) as api:
        page = await api.http.get("/")
        assert page.status == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
        paths = re.findall(r'"(static/[^"]+)"', await page.text())
        assert {(await api.http.get(f"/{path}")).status for path in paths} == {200}
        assert (await api.http.get("/static/..%2Fmain.py")).status == 404

        api.server.draining = True
        assert (await api.http.get("/")).status == 503
        assert (await api.http.get("/", headers={"Accept": "text/html"})).status == 200


def test_the_page_names_no_other_host():
    """The libraries name their own sites in messages. tests/web sees to it that nothing is ever fetched."""
    own = [content for name, (content, _) in FILES.items() if not name.startswith("vendor/")]
    addresses = {each for content in own for each in re.findall(rb"https?://[\w./]+", content)}
    assert addresses == {b"http://www.w3.org/2000/svg"}  # a namespace, which is never fetched
