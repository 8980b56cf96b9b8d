"""Parsing only the functions of NVIDIA's libdevice that a kernel calls.

Triton parses the whole library for each kernel that calls one, such as `exp`, which is a third of a small
kernel's compilation. After the first time, it gets an excerpt with the same functions, and builds the same
code.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any

from kernelgrid.compat.private import Incompatible, require

_CALLED = re.compile(r"^declare .*@(__nv_\w+)", re.MULTILINE)
# Whatever a linked module holds beside the library's functions and what they refer to.
_KERNELS_OWN = re.compile(r"^define (?![^@]*@__(?:nv|internal)_).*\n(?:.*\n)*?}$|^![a-z].*$", re.MULTILINE)


def link_excerpts() -> None:
    with suppress(ImportError, Incompatible):  # it only saves time
        from triton._C.libtriton import llvm

        llvm.link_extern_libs = with_excerpts(require(llvm, "link_extern_libs"))


def with_excerpts(link: Callable[[Any, list[str]], None]) -> Callable[[Any, list[str]], None]:
    excerpts: dict[frozenset[str], str] = {}

    def link_less(module: Any, paths: list[str]) -> None:
        if len(paths) != 1 or not paths[0].endswith("libdevice.10.bc"):
            return link(module, paths)
        if (key := frozenset(_CALLED.findall(str(module)) + paths)) in excerpts:
            with NamedTemporaryFile("w", suffix=".ll", encoding="utf-8") as file:
                print(excerpts[key], file=file, flush=True)
                return link(module, [file.name])
        link(module, paths)
        excerpts[key] = _KERNELS_OWN.sub("", str(module)).replace("\ndefine internal ", "\ndefine ")
        return None

    return link_less
