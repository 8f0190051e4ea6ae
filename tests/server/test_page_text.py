"""How the page shows text: a user's verbatim, and a reply as Markdown."""

import pytest
from markdown_it import MarkdownIt

from support.page_steps import ask, press

pytest_plugins = ["support.page_fixtures"]

MARKDOWN = """\
# Plan
Some **bold, *nested* text**, `a < b`, 2 * 3 * 4, snake_case_name and [a link](http://127.0.0.1/a_(b)).

3. three
   - inner
     ```sh
     ls
     ```

4. four

> quoted

| key | value |
|---|---:|
| a \\| b ||

---
```python
def f():
    return "**"
```
End \U0001f6b2"""
SHAPED = "def f(*a, **k):\n    # _sum_ of \\* and [x](http://127.0.0.1/)\n\n\t- *a* `b`  | c\n"
DOCSTRING = 'def f():\n    """\n    ```\n    *a*\n    ```\n    """\n'


def indented(text, indent):
    return "".join(indent + line for line in text.splitlines(keepends=True))


# By reply, the text of each piece of code in it.
CODE = {
    f"So:\n\n{indented(SHAPED, '    ')}\nEnd": [indented(SHAPED, "    ")],
    "So:\n\n\t# *a*\n\t- b\n": ["\t# *a*\n\t- b\n"],
    "def f():\n    return *a*\n    - 1": ["    return *a*\n    - 1\n"],
    "- a\n\n      *b*\n      # c": ["    *b*\n    # c\n"],
    "-     *b*": ["    *b*\n"],
    ">     *b*": ["    *b*\n"],
    f"~~~\n{SHAPED}```\n~~~": [f"{SHAPED}```\n"],
    f"```python\n{DOCSTRING}```": [DOCSTRING],
    "```md\n# a\n```sh\nls *a*\n```\n*b*\n```\n`c`": ["# a\n```sh\nls *a*\n```\n*b*\n", "c"],
    "```x = *a*\ny\n```": ["x = *a*\ny\n"],
    f"1. a\n   ```\n{indented(SHAPED, '   ')}   ```": [SHAPED],
    f"1. a\n   ```\n{SHAPED}   ```\n2. `b`": [SHAPED, "b"],
    f"1. a\n\t```\n{indented(SHAPED, chr(9))}\t```": [SHAPED],
    "1. a\n   - ```\n     *b*\n     ```\n2. `c`": ["*b*\n", "c"],
    "  ```\nif a:\n    b\n  ```": ["if a:\n    b\n"],
    "``a`b`` `c``d` ````e```f````": ["a`b", "c``d", "e```f"],
    "**see `**kwargs` and `a**` too** *b `c* d`": ["**kwargs", "a**", "c* d"],
    "`a *b*\nc *d*` `\\` `\\*`": ["a *b*", "c *d*", "\\", "\\*"],
    "[`a[0]`](http://127.0.0.1/)": ["a[0]"],
    "# `a   b`\n| `a || b` | `c\\|d` |\n|-|-|": ["a   b", "a || b", "c\\|d"],
}
UNMARKED_CODE = (
    "x**2 + y**2",
    "(a + b)**2 - c[0]**n",
    "f(**a) + g(**b)",
    "(a)*b + c*(d)",
    "src/**/a and lib/**/*.py",
    "__init__ and snake_case_name",
    ">>> 1 + 1",
)


def test_a_users_text_is_shown_verbatim(page):
    for text in ("x**2 + y**2 and **b**,  `c`", f"  {SHAPED}", MARKDOWN):
        ask(page, text)
        assert page.locator(".user").last.inner_text() == text


def test_every_form_of_code_keeps_every_character(page, engine):
    shown = {}
    for source in CODE:
        engine.say(f"</think>{source}", burst=9)
        shown[source] = ask(page).locator("code").all_inner_texts()
        press(page, "New chat")
    assert shown == CODE


def test_unmarked_code_is_not_taken_for_marks(page, engine):
    engine.say("</think>" + "\n\n".join(UNMARKED_CODE), burst=9)
    assert tuple(ask(page).locator(".markdown p").all_inner_texts()) == UNMARKED_CODE


def test_a_path_keeps_its_backslashes(page, engine):
    paths = (
        r"\\host\share\_old",
        r"See (\\host\_old) and \\host.",
        r"C:\_old and ..\_new\_a_",
        r"C:\Program Files (x86)\_old\#1\[a]",
        r"dir\sub\*.txt or dir\sub\*.log",
        r"^\d+\\\[\w\]$",
    )
    engine.say("</think>" + "\n\n".join((*paths, r"**C:\a\_b**")), burst=9)
    body = ask(page).locator(".markdown")
    assert tuple(body.locator("p").all_inner_texts()[:-1]) == paths
    assert body.locator("strong, em").all_inner_texts() == [r"C:\a\_b"]


def test_escapes_are_read_as_markdown_it_reads_them(page, engine):
    lines = (
        r"snake\_case, \*a\*, \`b\` and \[c\]",
        r"a\\b, \\ and \\\*",
        r"C:\\Users\\me\\\_old",
        r"C:\dir holds snake\_case and \*stars\*",
        r"\# 1, \<T\>, A:\* and \~\~a\~\~",
        r"`C:\dir`\_old",
    )
    engine.say("</think>" + "\n\n".join(lines), burst=9)
    parsed = (MarkdownIt().parseInline(line)[0].children for line in lines)
    expected = ["".join(token.content for token in tokens) for tokens in parsed]
    assert ask(page).locator(".markdown p").all_inner_texts() == expected


@pytest.mark.parametrize(
    ("written", "shown"),
    [((3, 7, 12), (3, 7, 12)), ((1, 1, 3, 0), (1, 1, 3, 0)), ((1, 1, 1), (1, 2, 3))],
)
def test_a_list_keeps_its_numbers_unless_all_are_one(page, engine, written, shown):
    engine.say("</think>" + "".join(f"{number}. a\n" for number in written), burst=3)
    ask(page)
    tree = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    markers = [node["name"]["value"] for node in tree if node["role"]["value"] == "ListMarker"]
    assert markers == [f"{number}. " for number in shown]


def test_markdown(page, engine):
    engine.say(f"</think>{MARKDOWN}", burst=3)
    body = ask(page).locator(".markdown")
    expected = {
        "h3": ["Plan"],
        "strong": ["bold, nested text"],
        "em": ["nested"],
        "p > code": ["a < b"],
        "a[href='http://127.0.0.1/a_(b)']": ["a link"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul pre": ["ls\n"],
        "blockquote": ["quoted"],
        "td": [" a | b ", ""],
        "hr + .listing pre": ['def f():\n    return "**"\n'],
        ".listing + p": ["End \U0001f6b2"],
    }
    assert {each: body.locator(each).all_text_contents() for each in expected} == expected


def test_markdown_is_the_same_however_it_arrives_and_keeps_its_offsets(page):
    script = """async (source) => {
        const { Markdown } = await import("./page/markdown.js");
        const marks = ["\\n", "\\n\\n", " ", "  ", "- ", "1. ", "> ", "|", "-", "```", "`", "*",
                       "**", "_", "#", "a", "\\\\", "\\r\\n", "\\t", "\\n    ", "\\n```"];
        let seed = 1;
        const pick = () => marks[(seed = (seed * 48271) % 2147483647) % marks.length];
        const random = Array.from({ length: 300 }, () => Array.from({ length: 40 }, pick).join(""));
        const deep = [">".repeat(9999), "- ".repeat(9999) + "a", "*a ".repeat(9999)];
        return [source, ...random, ...deep].filter((text) => {
            let misplaced = false;
            const paint = (piece, at) => ((misplaced ||= !text.startsWith(piece, at)), piece);
            const [whole, grown] = [new Markdown(paint), new Markdown(paint)];
            whole.show(text);
            for (let end = 0; end < 400; end++) grown.show(text.slice(0, end));
            grown.show(text);
            return misplaced || whole.node.outerHTML !== grown.node.outerHTML;
        });
    }"""
    assert page.evaluate(script, MARKDOWN) == []
