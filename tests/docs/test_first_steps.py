"""A newcomer's first steps work as written, with nothing but what the pages give."""

import itertools
import sys

from experts.server.hosting import loading
from tests.cli.processes import EXPERTS, Process
from tests.docs import manual


def first(language, page):
    return next(one.code for one in manual.snippets(language) if one.page.name == page)


def test_the_first_client_calls_the_first_servers(tmp_path):
    (tmp_path / "model.py").write_text(first("python", "serving.md"))
    serve, join, status = manual.commands_in(first("sh", "serving.md"))

    def start(words, address=""):
        return Process(EXPERTS, *[word.replace("ADDRESS", address) for word in words], cwd=tmp_path)

    with start(serve) as server, start(join, address := server.ready()) as second:
        second.ready()
        with (
            start(status, address) as shown,
            Process(sys.executable, "-c", first("python", "client.md"), EXPERTS_PEERS=address) as client,
        ):
            assert shown.finish() == 0, shown.stderr
            assert shown.line().startswith("Servers: 2 up")
            assert client.finish() == 0, client.stderr


def test_every_command_that_names_model_py_fits_the_one_in_the_manual():
    defined = {}
    exec(first("python", "serving.md"), defined)
    uses = set()
    for snippet in manual.snippets("sh"):
        for words in manual.commands_in(snippet.code):
            pairs = list(itertools.pairwise(words))
            if (spec := dict(pairs).get("--module", "")).startswith("model.py:"):
                uses.add((spec.removeprefix("model.py:"), *(word for flag, word in pairs if flag == "--arg")))
    assert uses
    for factory, *arguments in uses:
        defined[factory](**loading.parse_arguments(arguments, "--arg"))
