"""The figures as Snakemake's own --report wants them: in one output folder, with a caption beside each."""

import re
import shutil
from pathlib import Path

from kernelgrid.report import formats
from kernelgrid.report.figures import read_figures


def write_gallery(figures: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for figure in read_figures(figures):
        target = folder / figure.file.replace(".", "/", 1)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(figures / figure.file, target)
        words = formats.one_line(f"{figure.title}. {figure.caption} {figure.alt}")
        # Escaped, so that reStructuredText finds no markup in a user's names.
        target.with_suffix(".rst").write_text(re.sub(r"([^\w\s]|_)", r"\\\1", words) + "\n", encoding="utf-8")
