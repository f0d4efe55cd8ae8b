"""The manual's links lead somewhere, its commands parse, and its reference is the code's."""

import os
import re
import subprocess

import pytest
import typer

from experts_cli.main import app
from scripts import reference
from tests.docs import manual
from tests.docs.manual import commands_in

EXPERTS = typer.main.get_command(app)
SHELL = [one for one in manual.snippets("sh", "ini") if commands_in(one.code)]


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    links = [
        (page, link)
        for page in manual.PAGES
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", manual.prose(page))
    ]

    def leads_somewhere(page, link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in manual.anchors(target.read_text("utf-8")))

    assert len(links) > len(manual.PAGES)
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    readme, *pages = manual.PAGES
    assert [page.name for page in pages if f"](docs/{page.name})" not in manual.prose(readme)] == []


def test_every_page_that_the_code_names_exists():
    folders = ("balancer", "experts", "cli", "deploy", "examples", "benchmarks", "scripts")
    files = [
        file
        for folder in folders
        for file in (manual.ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yml", ".json", ".html", ".js")
    ]
    named = {page for file in files for page in re.findall(r"\bdocs/\w+\.md", file.read_text("utf-8"))}
    assert named
    assert [page for page in named if not (manual.ROOT / page).exists()] == []


def test_the_reference_is_what_the_code_says():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, "it is stale: run .venv/bin/python scripts/reference.py"


@pytest.mark.parametrize("snippet", SHELL, ids=lambda one: one.name)
def test_the_parser_takes_every_command(snippet, tmp_path, monkeypatch):
    """The manual's own config file stands in for each that is named, and so is checked too."""
    config = tmp_path / "experts.toml"
    config.write_text(manual.snippets("toml")[0].code)
    for name in [name for name in os.environ if name.startswith("EXPERTS_")]:
        monkeypatch.delenv(name)
    for name, *words in commands_in(snippet.code):
        if "--config" in words:
            words[words.index("--config") + 1] = str(config)
        EXPERTS.commands[name].make_context(name, words, parent=typer.Context(EXPERTS))


def test_every_command_but_the_demo_is_shown_in_a_snippet():
    shown = {name for snippet in SHELL for name, *_ in commands_in(snippet.code)}
    assert shown | {"demo"} == set(EXPERTS.commands)


def test_commands_within_sentences_name_only_flags_that_exist():
    mentions = [
        (page.name, name, flag)
        for page in manual.PAGES
        for name, rest in re.findall(r"`experts ([a-z]+)([^`]*)`", manual.prose(page))
        for flag in re.findall(r"--[\w-]+", rest)
    ]
    known = {
        name: {flag for one in own.params for flag in one.opts} for name, own in EXPERTS.commands.items()
    }
    assert mentions
    assert [(page, name, flag) for page, name, flag in mentions if flag not in known[name]] == []


def test_the_shell_can_read_every_shell_snippet():
    for snippet in manual.snippets("sh"):
        result = subprocess.run(
            ["bash", "-n"], input=snippet.code, capture_output=True, text=True, timeout=30
        )
        assert not result.returncode, f"{snippet.name}: {result.stderr}"
