#!/usr/bin/env python3
"""Estimates with llvm-mca how near the tallest kernels' inner loops come to a core's multiply-add peak.

It is for instruction sets that cannot be timed here, and takes every load to hit L1.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator

# The staged loops know no format, only how many multipliers a slice has and whether it has a minimum.
KERNELS = {
    "one multiplier": r"Staged\w+<.*Target, 1, false>",
    "with a minimum": r"Staged\w+<.*Target, 1, true>",
    "two multipliers": r"Staged\w+<.*Target, 2, false>",
    "two, with minimums": r"Staged\w+<.*Target, 2, true>",
    "float": r"FloatProducts<.*, 32, false>",
}
PRODUCT = re.compile(r"(\{vex\}\s+)?(vpdpbusd|sdot|smmla)\b")
FLOAT_PRODUCT = re.compile(r"(vfmadd|fmla)")
STACK_ACCESS = re.compile(r".*(\(%rsp|\[sp)")

Code = list[tuple[int, str]]


def output_of(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def tallest_staged(listing: str, kernel: str) -> Code:
    functions = re.findall(rf"^\w+ <.*{kernel}.*::staged<(\d+), (\d+)>.*>:\n((?:.+\n)+)", listing, re.MULTILINE)
    body = max(functions, key=lambda function: (int(function[0]), int(function[1])))[2] if functions else ""
    lines = re.findall(r"^ *(\w+):\s+(.*?)\s*(?:[<#]\s?[0a-z]\w*[ :<].*|//.*)?$", body, re.MULTILINE)
    return [(int(address, 16), line) for address, line in lines]


def loops(code: Code) -> Iterator[list[str]]:
    for end, line in code:
        if (branch := re.match(r"(j\w+|b\.\w+|cbn?z)\s.*0x(\w+)", line)) and int(branch[2], 16) < end:
            yield [text for address, text in code if int(branch[2], 16) <= address < end]


def cycles(lines: list[str], triple: str, cpu: str) -> float:
    rounds = 50
    body = "\n".join(line for line in lines if not re.match(r"(j\w+|b|b\.\w+|cbn?z|nop\w*)\b", line))
    report = output_of("llvm-mca", f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={rounds}", text=body)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("object", help="such as build/kernels/CMakeFiles/hostmoe_target_avx_vnni.dir/targets/*.o")
    parser.add_argument("cpu", help="as llvm-mca names it, such as alderlake")
    parser.add_argument("--integer-peak", type=float, required=True, help="byte products a cycle, in instructions")
    parser.add_argument("--float-peak", type=float, default=2, help="multiply-adds a cycle, in instructions")
    arguments = parser.parse_args()
    is_arm = "aarch64" in output_of("llvm-objdump", "--file-headers", arguments.object)
    features = ["--mattr=+dotprod,+i8mm"] if is_arm else []
    listing = output_of("llvm-objdump", "-d", "--demangle", "--no-show-raw-insn", *features, arguments.object)
    for name, kernel in KERNELS.items():
        product, peak = (FLOAT_PRODUCT, arguments.float_peak) if name == "float" else (PRODUCT, arguments.integer_peak)
        code = tallest_staged(listing, kernel)
        if not code:  # the tier takes it from the one below
            continue
        inner = min((loop for loop in loops(code) if any(map(product.match, loop))), key=len)
        products = sum(1 for line in inner if product.match(line))
        share = products / peak / cycles(inner, "aarch64" if is_arm else "x86_64", arguments.cpu)
        on_stack = sum(1 for line in inner if STACK_ACCESS.match(line))
        print(f"{name:18} {share:4.0%} of the peak; {products} products, {on_stack} accesses to the stack")


if __name__ == "__main__":
    main()
