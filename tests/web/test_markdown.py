"""The page's Markdown renderer, run in the browser on whole answers and on every start of one."""

import pytest

from tests.support.browser import Visitor

RENDER = """async (texts) => {
    const { renderMarkdown } = await import("./static/markdown.js");
    return texts.map((text) => {
        const root = document.createElement("div");
        root.append(...renderMarkdown(text));
        for (const header of root.querySelectorAll("header")) header.remove();
        for (const a of root.querySelectorAll("a")) ["title", "target", "rel"].forEach((x) => a.removeAttribute(x));
        return root.innerHTML;
    });
}"""
CASES = {
    "# One\ntwo\nthree\n\n---": "<h3>One</h3><p>two\nthree</p><hr>",
    "**a *b* c** ~~d~~ _e_": "<p><strong>a <em>b</em> c</strong> <del>d</del> <em>e</em></p>",
    "***a*** and **b *c***": "<p><strong><em>a</em></strong> and <strong>b <em>c</em></strong></p>",
    r"snake_case_name, 2 * 3 * 4, a*b*c, \*x\*, \(y\)": r"<p>snake_case_name, 2 * 3 * 4, a*b*c, *x*, \(y\)</p>",
    "`<b>*x*` ``a`b``": "<p><code>&lt;b&gt;*x*</code> <code>a`b</code></p>",
    "```py\n# <i>\n\n  x": '<div class="code"><pre><code># &lt;i&gt;\n\n  x</code></pre></div>',
    "3. a\n   - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "- a\n  ```\n  b\n  ```": '<ul><li><p>a</p><div class="code"><pre><code>b</code></pre></div></li></ul>',
    "a\n    b\n\n    *c*\n\n      # d\n\ne": "<p>a\n    b</p>"
    '<div class="code"><pre><code>*c*\n\n  # d</code></pre></div><p>e</p>',
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| 1 | 2 |": '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr>'
    '</thead><tbody><tr><td>1</td><td class="right">2</td></tr></tbody></table></div>',
    "[a](https://a.invalid/x_(y))": '<p><a href="https://a.invalid/x_(y)">a</a></p>',
    "(see http://a.invalid/b).": '<p>(see <a href="http://a.invalid/b">http://a.invalid/b</a>).</p>',
    "![a](https://a.invalid/a.png)": '<p><a href="https://a.invalid/a.png">Image: a</a></p>',
    "[a](JavaScript:x) [b](data:text/html,x) [c](/x)": "<p>[a](JavaScript:x) [b](data:text/html,x) [c](/x)</p>",
}


@pytest.fixture(scope="module")
def render(browser, tiny_stack):
    page = Visitor(browser, tiny_stack.url).page
    return lambda texts: page.evaluate(RENDER, list(texts))


def test_markdown_becomes_the_right_elements(render):
    assert dict(zip(CASES, render(CASES), strict=True)) == CASES


def test_an_answer_can_be_cut_anywhere(render):
    text = "\n\n".join(CASES)
    assert all(render(text[:end] for end in range(1, len(text))))


@pytest.mark.timeout(20, func_only=True)  # It is about a second's work, and the rest is for a busy machine.
def test_a_model_that_repeats_one_mark_does_not_hang_the_page(render):
    marks = ["*", "**a ", "`", "[", "[a](", "> ", "- ", "- a\n ", "_a ", "|-\n", "http://", " ", "\n"]
    assert all(html.endswith(">") for html in render(f"{mark * 3000}x" for mark in marks))
