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
    "# One\ntwo\nthree\n\n---": "<h3>One</h3><p>two<br>three</p><hr>",
    "**a *b* c** ~~d~~ _e_": "<p><strong>a <em>b</em> c</strong> <s>d</s> <em>e</em></p>",
    r"snake_case_name, 2 * 3 * 4, \*x\*, main.py": "<p>snake_case_name, 2 * 3 * 4, *x*, main.py</p>",
    "`<b>*x*` ``a`b``": "<p><code>&lt;b&gt;*x*</code> <code>a`b</code></p>",
    "<div onclick=x>\n*a*</div>": "<p>&lt;div onclick=x&gt;<br><em>a</em>&lt;/div&gt;</p>",
    "```\n# <i>\n\n  x\n```": '<div class="code"><pre><code># &lt;i&gt;\n\n  x</code></pre></div>',
    "```py\nif '</span>&amp;'\n```": '<div class="code"><pre><code><span class="hljs-keyword">if</span> '
    "<span class=\"hljs-string\">'&lt;/span&gt;&amp;amp;'</span></code></pre></div>",
    "3. a\n   - b\n4. c\n\nd": '<ol start="3"><li>a<ul><li>b</li></ul></li><li>c</li></ol><p>d</p>',
    "- a\n\t- b\n\nc": "<ul><li>a<ul><li>b</li></ul></li></ul><p>c</p>",
    "1. a\n\t```\n\tb\n\t  c\n\t```": '<ol start="1"><li>a<div class="code"><pre><code>b\n  c</code></pre></div>'
    "</li></ol>",
    "a\n\n    *c*\n\n      # d\n\ne": '<p>a</p><div class="code"><pre><code>*c*\n\n  # d</code></pre></div><p>e</p>',
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| 1<br>2 | 3\\|4 |": '<div class="table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody><tr><td>1<br>2</td><td class="right">3|4</td></tr></tbody>'
    "</table></div>",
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
