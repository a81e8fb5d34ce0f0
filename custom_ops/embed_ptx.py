"""Writes the source that defines turing_modules(), from the files that nvcc kept.

    python embed_ptx.py OUTPUT FATBINARY [FOLDER ...]

The driver always takes a fat binary's newest code, so PTX that must win over it has to lie apart.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def pack(fatbinary: str, folder: Path) -> tuple[Path, list[str]]:
    """The folder's compute_75 PTX as a compressed fat binary, and the kernels in it."""
    (ptx,) = folder.glob("*.compute_75.ptx")
    image = folder / "turing.fatbin"
    # fatbinary splits its options at commas, which the folder's path may hold.
    command = [fatbinary, f"--create={image.name}", f"--image3=kind=ptx,sm=75,file={ptx.name}"]
    subprocess.run([*command, "-64", "--compress-mode=size"], cwd=folder, check=True)
    return image, re.findall(r"\.entry ([\w$]+)", ptx.read_text())


def main(output: str, fatbinary: str, *folders: str) -> None:
    with ThreadPoolExecutor() as pool:
        modules = list(pool.map(partial(pack, fatbinary), map(Path, folders)))
    images = "".join(
        f'asm(R"(.pushsection .rodata\n.balign 16\nturing_{index}: .incbin "{image}"\n'
        f'.popsection)");\nextern "C" [[gnu::visibility("hidden")]] char turing_{index}[];\n'
        for index, (image, _) in enumerate(modules)
    )
    rows = "".join(
        f'{{turing_{index}, " {" ".join(kernels)} "}},\n'
        for index, (_, kernels) in enumerate(modules)
    )
    Path(output).write_text(
        f'#include <vector>\n#include "kernels/device/turing_ptx.hpp"\n{images}'
        "std::span<const onnxfuse::PtxModule> onnxfuse::turing_modules() {\n"
        f"static const std::vector<PtxModule> modules = {{\n{rows}}};\n"
        "return modules;\n}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
