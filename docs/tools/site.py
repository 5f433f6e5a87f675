"""A hook for MkDocs, which gives the site the repository's layout.

The same relative links then work in the site and in the plain files, also those that lead out of
`docs`, to the README or to an example.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]

_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "examples/README.md")
_LANGUAGES = {".yaml": "yaml", ".py": "python"}


def on_files(files: Files, config: Any) -> Files:
    own = [file for file in files if file.src_dir == config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in own if not file.src_uri.startswith("tools/")]
    notebooks = (str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*/*.ipynb"))
    where = str(ROOT), config.site_dir, config.use_directory_urls
    placed = [File(path, *where) for path in (*paths, *_PAGES, *notebooks)]
    examples = [
        File.generated(config, f"examples/{name}.md", content=_shown(ROOT / "examples" / name))
        for name in _examples()
    ]
    return Files([*(file for file in files if file not in own), *placed, *examples])


def on_page_markdown(markdown: str, page: Any, **_: object) -> str:
    """A link to an example's folder leads to the page that shows its files."""
    start = "" if page.file.src_uri == "examples/README.md" else "[./]*examples/"
    return re.sub(rf"\]\(({start}(?:{'|'.join(_examples())}))\)", r"](\1.md)", markdown)


def _examples() -> list[str]:
    files = (path for suffix in _LANGUAGES for path in ROOT.glob(f"examples/*/*{suffix}"))
    return sorted({path.parent.name for path in files})


def _shown(folder: Path) -> str:
    files = [path for suffix in _LANGUAGES for path in sorted(folder.glob(f"*{suffix}"))]
    parts = (f"## {e.name}\n\n```{_LANGUAGES[e.suffix]}\n{e.read_text()}```\n" for e in files)
    return "\n".join([f"# Example: {folder.name}\n", *parts])
