"""Writes the source that defines turing_modules(), from the files that nvcc kept.

    python embed_ptx.py OUTPUT FATBINARY [FOLDER ...]

The driver always takes a fat binary's newest code, so PTX that must win over it has to lie apart.
"""

import re
import subprocess
import sys
from pathlib import Path


def main(output: str, fatbinary: str, *folders: str) -> None:
    images, rows = [], []
    for index, folder in enumerate(map(Path, folders)):
        (ptx,) = folder.glob("*.compute_75.ptx")
        image = folder / "turing.fatbin"
        # fatbinary splits its options at commas, which the folder's path may hold.
        command = [fatbinary, f"--create={image.name}", f"--image3=kind=ptx,sm=75,file={ptx.name}"]
        subprocess.run([*command, "-64", "--compress-mode=size"], cwd=folder, check=True)
        kernels = " ".join(re.findall(r"\.entry ([\w$]+)", ptx.read_text()))
        images.append(
            f'asm(R"(.pushsection .rodata\n.balign 16\nturing_{index}: .incbin "{image}"\n'
            f'.popsection)");\nextern "C" [[gnu::visibility("hidden")]] char turing_{index}[];\n'
        )
        rows.append(f'{{turing_{index}, " {kernels} "}},\n')
    Path(output).write_text(
        f'#include <vector>\n#include "kernels/device/turing_ptx.hpp"\n{"".join(images)}'
        "std::span<const onnxfuse::PtxModule> onnxfuse::turing_modules() {\n"
        f"static const std::vector<PtxModule> modules = {{\n{''.join(rows)}}};\n"
        "return modules;\n}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
