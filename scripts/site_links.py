"""A hook of mkdocs: a page may link to a file outside docs/, which the site then carries as plain text."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]

# Only the pages at the top of docs/ have such links.
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in {path for page in ROOT.glob("docs/*.md") for path in OUTSIDE.findall(page.read_text("utf-8"))}:
        files.append(File.generated(config, f"source/{path}.txt", content=(ROOT / path).read_bytes()))
    return files


def on_page_markdown(markdown: str, files: Files, **_: object) -> str:
    def carried(link: re.Match[str]) -> str:
        return f"](source/{link[1]}.txt)" if files.get_file_from_path(f"source/{link[1]}.txt") else link[0]

    return OUTSIDE.sub(carried, markdown)
