"""Lay the figures out for Snakemake's own --report: a folder per subject, and a caption beside each."""

import argparse
import json
import re
import shutil
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=Path("report/figures"), help="plot.py's folder")
    parser.add_argument("--output", type=Path, default=Path("results/gallery"), help="where the copies go")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    for figure in json.loads((args.figures / "figures.json").read_text())["figures"]:
        target = args.output / figure["file"].replace(".", "/", 1)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(args.figures / figure["file"], target)
        words = " ".join(f"{figure['title']}. {figure['caption']} {figure['alt']}".split())
        # Escaped, so that reStructuredText finds no markup in a user's names.
        target.with_suffix(".rst").write_text(re.sub(r"([^\w\s]|_)", r"\\\1", words) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
