"""Writes random workflow functions, over all of the syntax that the compiler supports.

`i` and `j` are numbers, `xs` and `ys` lists of them, `rows` a list of lists, `d` a dict, `box` an
instance, and `u` anything, or unbound. They come to share objects in many ways.
"""

HEAD = """\
async def function(i: int, xs: list[int]):
    j, ys, d, box = 1, [4, 5], {"a": 1, "b": 2}, Box(0, xs)
    rows, queue = [xs, ys, [6]], deque([1, 2], maxlen=3)
    def total(): return sum(xs) + j
"""

NUMBERS = [
    *["i", "j", "0", "2", "box.n", "len({list})", "total()", "{list}[0]", "d[{key}]"],
    *["({int} + {int})", "(7 // {small})", "-{int}", "max({int}, {int})", "(j := {int})"],
    *["({int} and {int})", "({int} or {int} or {int})", "({int} if {test} else {int})"],
    *["{list}.pop()", "note({int})", "sum([*{list}, {int}])", "sum(k + i for k in xs)"],
    *["pick(*{list}, last={int})", "pick({int}, **{{'last': {int}}})", "d.get({key}, {int})"],
    *["len(f'{{{int}}}-{{{int}!r:>{{{small}}}}}')", "(lambda: i)()", "({int}, {int})[{small}]"],
    *["sum({{{int}: {int}, **{{9: {int}}}}}.values())", "len({{{int}, {int}}})"],
]
AWAITED_NUMBERS = [
    *["(await inc({tag}, {int}))"] * 4,
    *["(await inc(n={int}, tag={tag}))", "(await flaky({tag}, {int}))", "(await add({tag}, xs))"],
    *["(await plain({int}))", "(await STEPS[{small} % 2]({tag}, {int}))", "(await Wait(ping))"],
    *["((await Sleep(1)) or 3)", "(await (plain if {test} else double)({int}))"],
]
LISTS = [
    *["xs", "ys", "xs", "ys", "box.items", "rows[{small}]", "[{int}, {int}]"],
    *["({list} + {list})", "{list}[{small}:{int}]", "({list} or {list})"],
    *["[{int} + k for k in {list}[:2] if {test}]", "[k + m for k in (1, 2) for m in {list}[:2]]"],
    *["[*{{k: {int} for k in range(2)}}.values()]", "sorted({{{int} for i in (1, 2)}})"],
]
AWAITED_LISTS = ["(await listed({tag}, {int}))", "(await All([double(1), double({small})]))"]
TESTS = [
    *["{int} < {int}", "{int} < {int} <= {int}", "{int} % 2", "not {int}", "xs is ys", "ys"],
    *["{list} is box.items", "{int} in {list}", "({test} and {test})", "({test} or {test})"],
]
STATEMENTS = [
    *["i = {int}", "j += {int}", "i = j = {int}", "i, j = {int}, {int}", "u = {list}", "u = box"],
    *["xs = {list}", "ys = {list}", "ys += [{int}]", "box.items = {list}", "box.n += {int}"],
    *["{list}.append({int})", "xs.append({int})", "rows.append({list})", "{list}.insert(0, {int})"],
    *["{list}[{small}] = {int}", "{list}[{small}] += {int}", "rows[0] += [{int}]", "del xs[:1]"],
    *["d['a'] = {int}", "d[{key}] = {int}", "queue.append({int})", "rows.reverse()", "del u"],
    *["see(u)", "see(xs, ys, rows, d, box, queue)", "see({int})", "{int}", "i: int = {int}"],
    *["assert {test}, {int}", "box = Box({int}, {list})", "u = (xs, [u])", "u = iter(xs)"],
    "see(next(u, None))",
    *["await inc({tag}, {int})"] * 3,
    "await flaky({tag}, {int})",
]
EXITS = ["return [{int}]", "return {list}", "raise Declined({int})", "raise KeyError({small})"]
LOOPS = [
    *["for i in {list}", "for j in range({small})", "for i, j in enumerate({list})"],
    *["for ys in rows", "for u, i in d.items()", "for i, xs in zip({list}, rows)", "for u in 'ab'"],
    *[
        "for j in reversed({list})",
        "for i in d.values()",
        "for box.n in (1, 2)",
        "for i in {{1, 2}}",
    ],
    *["for j in [*queue]", "for u in reversed(d)", "while {test}", "while {test}", "while True"],
]
HANDLERS = [
    *["except Declined as error", "except Exception as error", "except (KeyError, IndexError)"],
    *["except CancelledError", "except BaseException as error", "except Refused as error"],
]
PATTERNS = ["0 | 1", "int(j) if {test}", "[i, *ys]", "[] if {test}", "u if {test}"]


class Writer:
    def __init__(self, random):
        self._random, self._depth, self._tags = random, 0, 0
        self._may_await, self._room = True, random.randint(3, 16)
        """`_room` is about how many statements are left to write."""

    def function(self):
        body = self._block(1, 4, in_loop=False, in_handler=False, least=2)
        return (
            HEAD
            + "\n".join([*body, "    see(i, xs, rows, box)"][: None if self._one_in(2) else -1])
            + "\n"
        )

    def _one_in(self, count):
        return self._random.randrange(count) == 0

    def __getitem__(self, kind):
        """Fills a place in a template."""
        if kind == "tag":
            self._tags += 1
            return self._tags
        if kind in ("small", "key"):
            return self._random.choice(
                ["0", "1", "1", "2"] if kind == "small" else ["'a'", "'b'", "'a'", "'c'"]
            )
        plain, awaited = {
            "int": (NUMBERS, AWAITED_NUMBERS),
            "list": (LISTS, AWAITED_LISTS),
            "test": (TESTS, []),
        }[kind]
        if self._depth > 1 or self._one_in(3):
            return self._random.choice(
                {"int": ["i", "j", "1"], "list": ["xs", "ys"], "test": ["i < 3", "j"]}[kind]
            )
        is_awaited = awaited and self._may_await and self._one_in(3 if kind == "int" else 8)
        self._depth += 1
        text = self._fill(awaited if is_awaited else plain)
        self._depth -= 1
        return f"({text})" if kind == "test" else text

    def _fill(self, templates):
        usable = [template for template in templates if self._may_await or "await" not in template]
        return self._random.choice(usable).format_map(self)

    def _block(self, indent, room, *, in_loop, in_handler, least=1):
        lines = []
        for _ in range(self._random.randint(least, least + 1) if self._room > 0 else 1):
            lines += self._statement(indent, room, in_loop=in_loop, in_handler=in_handler)
        if indent > 1 and self._one_in(4):
            exits = EXITS + ["break", "continue"] * 2 * in_loop + ["raise"] * 2 * in_handler
            lines.append("    " * indent + self._fill(exits))
        return lines

    def _statement(self, indent, room, **where):
        def clause(head, extra=0, *first, **changes):
            pad = "    " * (indent + extra)
            body = self._block(indent + extra + 1, room - 1, **where | changes)
            return [f"{pad}{head}:", *(f"{pad}    {line}" for line in first), *body]

        def maybe(head, count=2):
            return clause(head) if self._one_in(count) else []

        self._room -= 1
        kind = self._random.randrange(8 + 2 * indent) if room and self._room > 0 else -1
        if kind == 0:
            return clause(f"if {self['test']}") + maybe(f"elif {self['test']}", 4) + maybe("else")
        if kind in (1, 2):
            return clause(self._fill(LOOPS), 0, "if is_spent(): break", in_loop=True) + maybe(
                "else", 4
            )
        if kind in (3, 4):
            lines = clause("try")
            for head in self._random.sample(HANDLERS, self._random.randrange(3)):
                is_named = head.endswith("error")
                lines += clause(
                    head,
                    0,
                    *["await Sleep(1)"] * (self._may_await and self._one_in(3)),
                    *["see(error)"] * is_named,
                    in_handler=True,
                )
            has_handler = any(line.startswith("    " * indent + "except") for line in lines)
            return (
                lines
                + (maybe("else", 3) if has_handler else [])
                + maybe("finally", 1 + has_handler)
            )
        if kind == 5 and self._one_in(2):
            lines = ["    " * indent + f"match {self._fill(['{int}', '{list}'])}:"]
            for _ in range(2):
                lines += clause(f"case {self._fill(PATTERNS)}", 1)
            return lines
        if kind == 6 and self._one_in(2):
            head = self._fill(["with suppress(Exception)", "with nullcontext({int}) as j"])
            before, self._may_await = self._may_await, False
            lines = clause(head)
            self._may_await = before
            return lines
        if kind == 7 and self._one_in(4):
            return [*clause("try"), "    " * indent + "except* Declined: see('group')"]
        return ["    " * indent + self._fill(STATEMENTS)]
